"""The CPU's model runner and graph manager."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import Module
from vllm.v1.worker.gpu.cudagraph_utils import has_compiled_submodule
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_plugin.config import BACKEND
from vllm_plugin.devices.cpu.graphs import record_as_one_call
from vllm_plugin.devices.cpu.platform import SpliceCpuPlatform
from vllm_plugin.steps.graph_manager import BoundedPaddingGraphManager, ForwardFunction
from vllm_plugin.steps.static_sampler import SamplerFeatures
from vllm_plugin.worker.runner import TorchModelRunner


class CpuGraphManager(BoundedPaddingGraphManager):
    """Limits padding, which costs as much as real tokens, while a replay saves only Python time.

    Attributes:
        replays_python: Whether each graph is one call of the Python code that it was captured from.
    """

    max_padding_tokens = SpliceCpuPlatform.max_padding_tokens
    replays_python = False

    def wrap_forward(self, function: ForwardFunction) -> ForwardFunction:
        """Return `function`, as one recorded call if `replays_python`."""
        return record_as_one_call(function) if self.replays_python else function

    def _warmup_for_capture(self, forward_fn: ForwardFunction) -> None:
        """Skip the warmup: no kernel is compiled per size, and recording runs the kernels."""


class CpuModelRunner(TorchModelRunner):
    """Captures only the default sampler, whose stages skip requests that do not use them."""

    manager_class = CpuGraphManager
    cudagraph_manager: CpuGraphManager

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        """Initialize the KV cache, and make graphs call a model that vLLM does not compile.

        Untraced Python could read tensors in ways that a recording does not see.
        """
        super().initialize_kv_cache(*args, **kwargs)
        self.cudagraph_manager.replays_python = self._is_untraced(self.model)

    def get_sampler_variants(self) -> Sequence[SamplerFeatures]:
        """Add a greedy sampler for speculation, which spares a float32 copy of every row."""
        variants = super().get_sampler_variants()
        return (SamplerFeatures.GREEDY, *variants) if self.speculator else variants

    def wrap_draft_forward(self, function: Callable[..., None]) -> Callable[..., None]:
        """Return `function`, as one recorded call if vLLM does not compile the draft model."""
        is_untraced = self.has_draft_model and self._is_untraced(self.get_draft_model())
        return record_as_one_call(function) if is_untraced else function

    def _is_untraced(self, model: Module) -> bool:
        return self.compilation_config.backend == BACKEND and not has_compiled_submodule(model)

    def prepare_inputs(self, *args: Any, **options: Any) -> InputBatch:
        """Prepare a step's inputs. For untraced code, zero the positions of the padding rows."""
        batch = super().prepare_inputs(*args, **options)
        if self.cudagraph_manager.replays_python:
            batch.positions[batch.num_tokens :] = 0  # Dynamic RoPE scales by their maximum.
        return batch
