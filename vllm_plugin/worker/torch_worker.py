"""The worker of a device that has neither Triton nor vLLM's compiled ops."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from vllm_plugin.patches.instance_overrides import replace_class
from vllm_plugin.patches.vllm_warmup import skip_gated_delta_kernels
from vllm_plugin.worker.sampler import TorchRejectionSampler, TorchSampler
from vllm_plugin.worker.worker import SpliceWorker


class EagerEncoderRunner(EncoderRunner):
    """Skips vLLM's `torch.compile` of single layers, which generates no code on these devices."""

    def execute_mm_encoder(self, *args: Any, **kwargs: Any) -> Any:
        """Return the encoder's outputs. No request waits for Dynamo to trace a layer."""
        with torch.compiler.set_stance("force_eager"):
            return super().execute_mm_encoder(*args, **kwargs)


class TorchWorker(SpliceWorker):
    """The base class of the CPU and NPU workers."""

    uses_triton = False
    sampler_class = TorchSampler

    def init_distributed(self) -> None:
        """Initialise the process groups and the random seed, and freeze the heap."""
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        # As vLLM does on CUDA. Otherwise each of its many collections walks every imported module.
        freeze_gc_heap()

    def load_model(self, **options: Any) -> None:
        """Load the model, and use this device's sampler unless the model supplies its own."""
        super().load_model(**options)
        if type(sampler := self.model_runner.sampler) is Sampler:
            replace_class(sampler, self.sampler_class)
            if rejection_sampler := self.model_runner.rejection_sampler:
                replace_class(rejection_sampler, TorchRejectionSampler)
        if self.uses_plugin_pipeline and self.model_runner.model_state.supports_mm_inputs:
            replace_class(self.model_runner.model_state.encoder_runner, EagerEncoderRunner)

    def compile_or_warm_up_model(self) -> Any:
        """Warm up without vLLM's Triton kernels for Gated DeltaNet."""
        with skip_gated_delta_kernels():
            return super().compile_or_warm_up_model()

    def _validate_triton(self) -> None:
        """Skip vLLM's check: the runner's Triton kernels are replaced by torch functions."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[Any]:
        return nullcontext()
