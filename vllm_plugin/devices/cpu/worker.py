"""The worker of the CPU device."""

from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import get_memory_node_info
from vllm.utils.math_utils import cdiv

from vllm_plugin.config import get_resolved_settings
from vllm_plugin.devices.cpu import check_sizes, latent_attention, native, shared_experts
from vllm_plugin.devices.cpu.graphs import CpuGraphs
from vllm_plugin.devices.cpu.kernel_set import create_kernel_set, get_lm_head_kernel
from vllm_plugin.devices.cpu.moe import CpuMoEMethod
from vllm_plugin.devices.cpu.runner import CpuModelRunner
from vllm_plugin.devices.cpu.sampler import CpuSampler
from vllm_plugin.log import logger
from vllm_plugin.ops.fused import LINEAR
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.patches import non_cuda_devices, parallelism
from vllm_plugin.patches.instance_overrides import limit_dummy_requests
from vllm_plugin.worker import lm_head
from vllm_plugin.worker.layer_checks import check_layer_kernels
from vllm_plugin.worker.torch_worker import TorchWorker

GIB = 1 << 30
# vLLM's default, nearly all of the device's memory, would starve the rest of the machine.
DEFAULT_KV_BYTES = 2 * GIB
WARMUP_REQUESTS = 4
# A recurrent state takes one block, and two with prefix caching. The third covers padded groups.
STATE_BLOCKS = 3


class CpuWorker(TorchWorker):
    """Serves on the plugin's C++ kernels, with the KV cache in host memory."""

    runner_class = CpuModelRunner
    sampler_class = CpuSampler
    gated_delta_layer = "vllm_plugin.devices.cpu.gated_delta.CpuGatedDeltaNet"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        non_cuda_devices.replace_streams_and_events()
        super().__init__(*args, **kwargs)
        self.graphs = CpuGraphs()

    def create_kernel_set(self) -> KernelSet:
        """Return the C++ kernels for the model's dtype."""
        return create_kernel_set(self.model_config.dtype)

    def open_device(self) -> None:
        """Load the kernel library, initialise the process groups and construct the runner."""
        self.device = torch.device("cpu")
        native.load_library()  # If it was not built, raise before any weights load.
        parallelism.exclude_token_counts_from_graphs()
        self.init_distributed()
        self._init_workspace_and_model_runner()

    def load_model(self, **options: Any) -> None:
        """Load the model, and self-check the kernels that its layers call directly."""
        # vLLM leaves a worker one thread after loading, expecting a GPU to do the arithmetic.
        threads = torch.get_num_threads()
        CpuMoEMethod.register_override()
        lm_head.register_logits_processor()
        if self._has_quantized_model():
            from vllm_plugin.devices.cpu.quantization.formats import register_formats

            register_formats()
        super().load_model(**options)
        torch.set_num_threads(threads)
        self._check_layer_kernels()
        logger.info("Serving with %s kernels on %d threads.", native.get_active_isa(), threads)

    def _has_quantized_model(self) -> bool:
        """Return whether to import vLLM's quantisation modules, which takes time."""
        draft = getattr(self.speculative_config, "draft_model_config", None)
        return any(model and model.quantization for model in (self.model_config, draft))

    def _check_layer_kernels(self) -> None:
        # The forward context has a draft model's attention and MoE layers too.
        roots = self.get_model(), *self.compilation_config.static_forward_context.values()
        layers = [layer for root in roots for layer in root.modules()]
        calls = *check_sizes.get_layer_calls(layers), *latent_attention.get_layer_calls(layers)
        if self._has_quantized_model():
            from vllm_plugin.devices.cpu.quantization.layers import get_layer_calls

            calls += tuple(get_layer_calls(layers))
        linear, draft = self.session.kernels.kernels[LINEAR], self.model_runner.get_draft_model()
        if LINEAR.name not in get_resolved_settings(self.vllm_config).disabled_rules:
            calls += tuple(shared_experts.install_linear_kernel(layers, draft, linear.max_tokens))
        kernel = get_lm_head_kernel(linear, self.model_config.dtype)
        models = filter(None, (self.get_model(), draft))
        check_layer_kernels(self.session, torch.nn.ModuleList(models), kernel, calls)

    def measure_kv_cache_memory(self) -> int:
        """Compile the model without running it, and return the KV cache's size in bytes."""
        runner, cache = self.model_runner, self.cache_config
        # Measure before tracing, so that cold and warm starts get the same KV cache size.
        memory, used = get_memory_node_info(), current_platform.get_current_memory_usage()
        # Models expect to be traced at the largest size. Running it as well would take seconds.
        self.session.is_compile_only = True
        # A draft model does compute logits, for each request.
        min_requests = max(WARMUP_REQUESTS, cdiv(runner.max_num_tokens, runner.max_model_len))
        max_requests = min_requests if runner.has_draft_model else runner.max_num_reqs
        with (
            set_current_vllm_config(self.vllm_config),
            non_cuda_devices.disable_nvml_check(),
            limit_dummy_requests(runner, min(max_requests, runner.max_num_reqs)),
        ):
            runner._dummy_run(runner.max_num_tokens, skip_attn=True, is_profile=True)
        self.session.is_compile_only = False
        ranks = get_resolved_settings(self.vllm_config).ranks_on_host
        if cache.kv_cache_memory_bytes:
            kv_bytes = cache.kv_cache_memory_bytes
        elif cache.gpu_memory_utilization is not None:
            kv_bytes = int(memory.total_memory * cache.gpu_memory_utilization / ranks - used)
        else:
            kv_bytes = min(self._get_default_kv_bytes(), memory.available_memory // (2 * ranks))
        if kv_bytes > memory.available_memory:
            raise ValueError(
                f"The KV cache would take {kv_bytes / GIB:.1f} GiB, but only "
                f"{memory.available_memory / GIB:.1f} GiB of memory is free. Lower "
                "--kv-cache-memory-bytes or --gpu-memory-utilization."
            )
        logger.info("KV cache: %.2f GiB. --kv-cache-memory-bytes changes it.", kv_bytes / GIB)
        return kv_bytes

    def warm_up_model(self) -> Any:
        """Warm up without large batches: they take seconds, and no CPU kernel is built by size."""
        if not self.session.models:
            return super().warm_up_model()
        with non_cuda_devices.skip_large_batches(self.vllm_config, WARMUP_REQUESTS):
            return super().warm_up_model()

    def choose_warmup_size(self, token_counts: list[int]) -> int:
        """Return the smallest of a range's ascending `token_counts`, which runs fastest."""
        return token_counts[0]

    def _get_draft_token_bytes(self) -> int:
        """Return the bytes of one token in the KV cache layers of the draft model, if any."""
        layers = self.compilation_config.static_forward_context.values()
        drafts = (layer for layer in layers if getattr(layer, "is_draft_layer", False))
        num_elements = sum(2 * layer.num_kv_heads * layer.head_size for layer in drafts)
        return num_elements * self.model_config.dtype.itemsize

    def _get_default_kv_bytes(self) -> int:
        """Return a size that holds one request of maximum length, and at most `max_num_seqs`."""
        model, parallel = self.model_config, self.parallel_config
        layers = self.compilation_config.static_forward_context.values()
        num_recurrent = sum(isinstance(layer, MambaBase) for layer in layers)
        num_attention = model.get_num_layers(parallel) - num_recurrent
        heads, block_size = model.get_num_kv_heads(parallel), self.cache_config.block_size
        token_bytes = 2 * heads * model.get_head_size() * model.dtype.itemsize
        # vLLM rounds a request up to whole blocks, and keeps one block for itself.
        num_tokens = num_attention * (model.max_model_len + 2 * block_size)
        request = (num_tokens + num_recurrent * STATE_BLOCKS * block_size) * token_bytes
        request += (model.max_model_len + 2 * block_size) * self._get_draft_token_bytes()
        max_requests = self.scheduler_config.max_num_seqs
        # With recurrent layers, vLLM refuses to start with fewer blocks than requests.
        min_blocks = max_requests + 1 if num_recurrent else 0
        min_bytes = max(request, min_blocks * num_attention * block_size * token_bytes)
        return max(min_bytes, min(DEFAULT_KV_BYTES, request * max_requests))
