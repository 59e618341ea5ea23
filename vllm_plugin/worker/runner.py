"""vLLM's V2 model runner, for devices that have no Triton."""

from typing import Any

from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator

from vllm_plugin.capture.device import NonCudaGraphDevice
from vllm_plugin.patches import non_cuda_devices
from vllm_plugin.patches.instance_overrides import replace_class
from vllm_plugin.steps.recurrent_state import TorchHybridModelState
from vllm_plugin.steps.runner import StepRunner
from vllm_plugin.worker import torch_kernels
from vllm_plugin.worker.draft_graphs import DraftGraphManager


class TorchModelRunner(StepRunner):
    """Runs torch functions in place of vLLM's Triton kernels, and captures through `graphs`."""

    graphs: NonCudaGraphDevice

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        """Allocate the KV cache, and register its block tables with the torch kernels."""
        if type(self.model_state) is MambaHybridModelState:
            replace_class(self.model_state, TorchHybridModelState)
        super().initialize_kv_cache(*args, **kwargs)
        torch_kernels.attach_block_tables(self.block_tables)
        if self.has_draft_model:
            self.plan_draft_graphs()

    @property
    def has_draft_model(self) -> bool:
        """Whether the speculator runs a model, which has graphs and KV cache layers of its own."""
        return isinstance(self.speculator, AutoRegressiveSpeculator)

    def plan_draft_graphs(self) -> None:
        """Give the speculator new graph managers, with the target's current mode and sizes."""
        speculator, target = self.speculator, self.cudagraph_manager
        speculator.init_cudagraph_manager(target.cudagraph_mode)
        for manager in speculator.prefill_cudagraph_manager, speculator.decode_cudagraph_manager:
            replace_class(manager, DraftGraphManager)
            manager.plan_graphs(target, self.wrap_draft_forward)

    def _init_kv_zero_meta(self) -> None:
        super()._init_kv_zero_meta()
        torch_kernels.attach_kv_caches(self.kv_block_zeroer, self.kv_caches)

    def capture_model(self, **options: Any) -> int:
        """Capture this device's graphs in place of CUDA graphs, and return their bytes."""
        with non_cuda_devices.redirect_graph_capture(self.graphs):
            return super().capture_model(**options)
