"""The worker of the CUDA device."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from vllm.config.vllm import enable_allreduce_rms_fusion
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_plugin import features
from vllm_plugin.compiler.check_inputs import get_sample_specs
from vllm_plugin.config import get_resolved_settings
from vllm_plugin.devices.cuda import dry_run, early_builds, fp8, jit_warmup, triton_cache
from vllm_plugin.devices.cuda.graphs import CudaGraphs
from vllm_plugin.devices.cuda.humming import load_humming_launcher
from vllm_plugin.devices.cuda.kernel_set import create_kernel_set
from vllm_plugin.devices.cuda.kernels.launch import query_device, use_dependent_launch
from vllm_plugin.devices.cuda.parallel_compile import compile_only, prefetch_compiler_key
from vllm_plugin.devices.cuda.runner import CudaModelRunner
from vllm_plugin.features.quantization import classify_quantization
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.fused import FP8_MATMUL, FP8_QUANTIZE, LINEAR
from vllm_plugin.ops.kernel_set import KernelSet, KernelTable
from vllm_plugin.patches import (
    attention_plan,
    compiled_models,
    failed_capture,
    unused_imports,
    vllm_warmup,
)
from vllm_plugin.ranks import gather_all_ranks
from vllm_plugin.worker import lm_head
from vllm_plugin.worker.layer_checks import check_layer_kernels
from vllm_plugin.worker.worker import SpliceWorker

# The codes of the features that choose the LM head's matmul, wrap the layer or move its weight.
LM_HEAD_EXCLUSIONS = frozenset({"batch_invariance", "linear_backend", "lora", "weight_offloading"})


class CudaWorker(SpliceWorker):
    """Serves on the plugin's Triton kernels, with vLLM's own attention backends."""

    graphs = CudaGraphs()
    runner_class = CudaModelRunner
    gated_delta_layer = "vllm_plugin.devices.cuda.gated_delta.CudaGatedDeltaNet"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        prefetch_compiler_key()
        enabled = get_resolved_settings(self.vllm_config).dependent_launch
        self.session.hooks.enter_context(use_dependent_launch(enabled))
        self.session.hooks.enter_context(unused_imports.defer_flashinfer_sampler())
        self.session.hooks.enter_context(attention_plan.plan_with_max_model_len())
        has_all_reduce = self.parallel_config.tensor_parallel_size > 1
        if has_all_reduce:
            self.session.hooks.enter_context(failed_capture.time_out_after_failure())
        if self.uses_plugin_pipeline:
            # Before Triton's driver starts, which builds a module of its own.
            self.session.hooks.enter_context(triton_cache.redirect_to_store(self.session.store))
            if not has_all_reduce:
                unused_imports.import_passes_without_flashinfer()
            if compiled_models.has_compiled_class(model := self.model_config):
                self.session.hooks.enter_context(compiled_models.register_compiled_class(model))

    def load_model(self, **options: Any) -> None:
        """Load the model while its kernels compile, then self-check the layers' kernels."""
        if self.session.kernels.compile_only:
            jit_warmup.start_sampler_compilation(self.vllm_config, self.report)
            if self.uses_plugin_pipeline:
                early_builds.start_layer_kernels(self.session)
        if not self.uses_plugin_pipeline:
            self._load_for_vllm_pipeline(**options)
            return
        lm_head.register_logits_processor()
        with fp8.override_fp8_kernels():
            super().load_model(**options)
        if isinstance(runner := self.model_runner, CudaModelRunner):
            runner.count_fused_attention = partial(self.session.count_matches, "rope_attention")
            self.session.hooks.callback(runner.packed_layers.release_copies)
            with self.report.time_phase("load"):
                self.report.packing = runner.packed_layers.pack_model(self)
        kernels, model = self.session.kernels.kernels, self.get_model()
        load_humming_launcher(model)
        for module in model.modules():
            # This kernel of Qwen's gated attention would hide the rotary embedding from the rules.
            if getattr(module, "use_fused_qk_norm_rope_gate", False):
                module.use_fused_qk_norm_rope_gate = False
        # FP8 layers call these ops directly, and only a compiled graph lists its calls.
        dtypes = (parameter.dtype for parameter in model.parameters())
        is_eager_fp8 = not self.session.models and FP8_DTYPE in dtypes
        ops = [op for op in (FP8_QUANTIZE, FP8_MATMUL) if is_eager_fp8 and op in kernels]
        dtype = self.model_config.dtype
        calls = [(op.name, get_sample_specs(op, dtype, self.device)) for op in ops]
        check_layer_kernels(self.session, model, kernels[LINEAR], calls)

    def _load_for_vllm_pipeline(self, **options: Any) -> None:
        """Load the model with vLLM's layers. In breakable graphs, the LM head is the plugin's."""
        used = features.find_used(self.vllm_config, lambda _: True)
        if not (
            self.compilation_config.use_breakable_cudagraph
            and query_device().capability >= 80  # The plugin's kernels need Ampere.
            and LM_HEAD_EXCLUSIONS.isdisjoint(feature.code for feature in used)
        ):
            super().load_model(**options)
            return
        lm_head.register_logits_processor()
        super().load_model(**options)
        session, device_name = self.session, current_platform.get_device_name(self.local_rank)
        session.enable_compiler(self.graphs, device_name)  # For its kernel selector.
        check_layer_kernels(session, self.get_model(), session.kernels.kernels[LINEAR], ())

    def create_kernel_set(self) -> KernelSet:
        """Return the Triton kernels, with their parallel builds timed in the report."""
        kernels = create_kernel_set(self.vllm_config)
        table = {**kernels.kernels, **self._all_reduce_kernels}
        return replace(kernels, kernels=table, compile_only=lambda: compile_only(self.report))

    @cached_property
    def _all_reduce_kernels(self) -> KernelTable:
        """The entries of the fused all-reduce, where vLLM's own pipeline would use it."""
        config = self.vllm_config
        is_disabled = "all_reduce_norm" in get_resolved_settings(config).disabled_rules
        if not self.uses_plugin_pipeline or is_disabled or not enable_allreduce_rms_fusion(config):
            return {}
        from vllm_plugin.devices.cuda.all_reduce import AllReduceFusion

        fusion = AllReduceFusion(config)
        self.session.hooks.callback(fusion.destroy_workspaces)
        return fusion.get_kernels()

    def measure_kv_cache_memory(self) -> int:
        """Run the profiling pass. The sampler's kernels compile while it traces the model."""
        if dry_run.is_supported(self):
            dry_run.start_sampler_kernels(self)
        return super().measure_kv_cache_memory()

    def warm_up_model(self) -> Any:
        """Compile a step's kernels in parallel, then run the needed parts of vLLM's warmup."""
        if dry_run.is_supported(self):
            dry_run.compile_step_kernels(self)
        if self.session.models and self.model_config.is_moe:
            dry_run.compile_expert_kernels(self)
        # FlashInfer's tuning runs collectives.
        skips_tuning = all(gather_all_ranks(self._has_only_known_kernels()))
        with vllm_warmup.skip_flashinfer_tuning() if skips_tuning else nullcontext():
            return super().warm_up_model()

    def _has_only_known_kernels(self) -> bool:
        """Return whether the model runs only the plugin's kernels, GEMMs and FlashAttention."""
        backends = {
            group.backend.get_name() for groups in self.model_runner.attn_groups for group in groups
        }
        # Before Blackwell, vLLM uses FlashInfer's matmuls only for FP8 block scales.
        formats = classify_quantization(self.vllm_config)
        uses_flashinfer = "block_fp8" in formats or (formats and query_device().capability >= 100)
        return (
            bool(self.session.models)
            and backends == {AttentionBackendEnum.FLASH_ATTN.name}
            and not (self.model_config.is_moe or self.speculative_config or uses_flashinfer)
        )

    def warm_up_device_kernels(self) -> None:
        """Build the variants of vLLM's attention, state and sampling kernels."""
        jit_warmup.warm_up_attention(self.model_runner)
        jit_warmup.warm_up_checkpoint_export(self.vllm_config)
        if self.model_runner.is_last_pp_rank and not self.model_runner.is_pooling_model:
            jit_warmup.warm_up_sampling(self.model_runner, self.report)
