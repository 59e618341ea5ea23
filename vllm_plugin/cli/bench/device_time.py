"""A vLLM worker extension that measures how long the GPU is busy."""

from collections.abc import Callable

from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from vllm.config import ModelConfig

# The busy microseconds and the launch count of each kernel or copy, by name.
type KernelTimes = dict[str, tuple[float, int]]


class DeviceTimer:
    """Methods for `collective_rpc`. vLLM's worker provides the two annotated attributes."""

    get_model: Callable[[], nn.Module]
    model_config: ModelConfig

    def get_weight_bytes(self) -> int:
        """Return the weight bytes that a decode step reads, which exclude an untied embedding."""
        total = sum(parameter.nbytes for parameter in self.get_model().parameters())
        config = self.model_config
        if getattr(config.hf_text_config, "tie_word_embeddings", False):
            return total
        return total - config.get_vocab_size() * config.get_hidden_size() * config.dtype.itemsize

    def start_device_timer(self) -> None:
        """Start profiling the GPU."""
        self._device_profile = profile(activities=[ProfilerActivity.CUDA])
        self._device_profile.start()

    def stop_device_timer(self) -> KernelTimes:
        """Stop profiling and return the times. An overlap counts for the earlier launch only."""
        self._device_profile.stop()
        events = self._device_profile.profiler.kineto_results.events()  # type: ignore[union-attr]
        launches = (event for event in events if event.device_type() == DeviceType.CUDA)
        times: KernelTimes = {}
        latest_end = 0
        for start, end, name in sorted((e.start_ns(), e.end_ns(), e.name()) for e in launches):
            busy_us, count = times.get(name, (0, 0))
            times[name] = busy_us + max(end - max(start, latest_end), 0) / 1000, count + 1
            latest_end = max(latest_end, end)
        return times
