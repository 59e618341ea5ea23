"""The model runner for CUDA."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.utils.math_utils import round_up
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_plugin.devices.cuda import sampler as fused
from vllm_plugin.devices.cuda.kernel_set import get_softmax
from vllm_plugin.devices.cuda.kernels.sampler import lm_head as fused_head
from vllm_plugin.devices.cuda.packing import PackedLayers
from vllm_plugin.devices.cuda.parallel_compile import is_compile_only
from vllm_plugin.devices.cuda.sampler_check import check_fused_sampler
from vllm_plugin.log import logger
from vllm_plugin.ops.attention import is_decode_batch
from vllm_plugin.patches import instance_overrides
from vllm_plugin.steps.decode_stages import (
    compute_logits,
    fuse_sampling_stages,
    run_unfused_sampling,
)
from vllm_plugin.steps.full_step import Phase, Stage, StepContext
from vllm_plugin.steps.guards import find_external_function, list_sampling_guards
from vllm_plugin.steps.recurrent_state import list_attention_groups
from vllm_plugin.steps.runner import StepRunner
from vllm_plugin.steps.static_sampler import SamplerFeatures
from vllm_plugin.worker import lm_head

# Triton compiles a variant of a kernel for an integer argument that is not a multiple of this.
INTEGER_SPECIALIZATION = 16
# The forward pass of such a batch hides the host's five launches, so they are not worth a capture.
MIN_EAGER_STEP_SIZE = 129
# The same for a split step. From here on, the host's time for each request's bitmask dominates.
MIN_EAGER_SPLIT_SIZE = 9


class CudaModelRunner(StepRunner):
    """Samples with the fused sampler where it applies, and otherwise with vLLM's Triton kernels.

    Attributes:
        count_fused_attention: Returns how many layers run the plugin's decode attention at a token
            count. The worker sets it if the plugin compiles the model.
    """

    count_fused_attention: Callable[[int], int] | None = None
    _is_sampler_checked = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.packed_layers = PackedLayers()
        self.stages.append(Stage(Phase.INPUTS, self._drop_unused_metadata))

    @property
    def has_fused_sampler(self) -> bool:
        """Whether the plugin's kernels sample."""
        return isinstance(self.sampler, fused.FusedSampler)

    def refresh_derived_weights(self) -> None:
        """Pack the weights again."""
        super().refresh_derived_weights()
        self.packed_layers.refresh_copies()

    def get_sampler_variants(self) -> Sequence[SamplerFeatures]:
        """Return few samplers: a kernel skips the work for a request that does not use it."""
        if self.has_fused_sampler:
            return (SamplerFeatures.ALL,)
        return SamplerFeatures.GUMBEL_NOISE, SamplerFeatures.PARAMETERS

    def map_slots(self, req_indices: Tensor, query_starts: Tensor, positions: Tensor) -> None:
        """Compute the rows' slots, without padding the rest of vLLM's buffer."""
        tables, size = self.block_tables, len(positions)
        slots = tables.slot_mappings[:, : round_up(size, INTEGER_SPECIALIZATION)]
        tables.compute_slot_mappings(req_indices, query_starts, positions, size, out=slots)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        """Check the sampler if no profiling run has, then initialize the KV cache."""
        self._check_sampler()
        super().initialize_kv_cache(*args, **kwargs)

    def capture_model(self, **options: Any) -> int:
        """Prepare the sampler for capture, then capture."""
        self.cudagraph_manager.min_eager_split_size = MIN_EAGER_SPLIT_SIZE
        if self.has_fused_sampler:
            self.stages = fuse_sampling_stages(self.stages, self._run_lm_head, _sample_and_advance)
            self.cudagraph_manager.min_eager_step_size = MIN_EAGER_STEP_SIZE
        elif self.sampler is not None and topk_topp_triton.is_supported(self.vocab_size):
            # A larger batch would otherwise reallocate it, and the graphs hold its address.
            topk_topp_triton.reserve_workspace(self.device, self.max_num_reqs, self.vocab_size)
        return super().capture_model(**options)

    def prepare_inputs(
        self, scheduled: SchedulerOutput, state: Any, graph: Any, *args: Any, **options: Any
    ) -> Any:
        """Give a batch that replays a mixed-batch graph the `max_query_len` of its capture.

        FlashAttention 3 derives the layout of its scheduler metadata from that bound, so with the
        batch's own the captured kernel would misread it.
        """
        batch = super().prepare_inputs(scheduled, state, graph, *args, **options)
        if graph.cg_mode == CUDAGraphMode.FULL and not graph.uniform_token_count:
            batch.max_query_len = graph.max_query_len or graph.num_tokens
        return batch

    def _init_runtime_state(self, **options: Any) -> None:
        """Construct vLLM's sampler, and convert it to the fused one if that applies."""
        super()._init_runtime_state(**options)
        if self.sampler is None:
            return
        reason = fused.get_config_fallback_reason(self.vllm_config)
        reason = reason or fused.get_sampler_fallback_reason(self.sampler)
        if reason:
            logger.info("Sampling with vLLM's kernels because of %s.", reason)
        else:
            fused.FusedSampler.convert(self.sampler)
        self._record_sampler(reason)

    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        """Check the sampler only now, so that its kernels compile while the model does."""
        self._check_sampler()
        super()._dummy_sampler_run(hidden_states)

    def _check_sampler(self) -> None:
        """Run the fused sampler's self-check once, and return to vLLM's sampler if it fails."""
        if self._is_sampler_checked or not self.has_fused_sampler or is_compile_only.get():
            return
        self._is_sampler_checked = True
        with self._report.time_phase("self_check"):
            error = check_fused_sampler(self.vllm_config, self.device)
        if error:
            logger.warning("The fused sampler failed its self-check and is disabled: %s", error)
            instance_overrides.replace_class(self.sampler, Sampler)
            self._record_sampler(f"a failed self-check: {error}")

    def _record_sampler(self, fallback_reason: str | None) -> None:
        """Report which sampler serves, and make vLLM's warmup build only the kernels of that."""
        steps = self._report.steps
        steps.sampler = "vllm" if fallback_reason else "splice"
        steps.sampler_fallback_reason = fallback_reason
        instance_overrides.set_top_k_top_p_warmup(self.jit_warmup_registry, bool(fallback_reason))

    def _run_lm_head(self, step: StepContext) -> None:
        """Set the logits. For a few rows, the LM head also does the sampler's pass over them."""
        outputs = step.outputs
        # A grammar's bitmask would invalidate the maxima.
        if not step.is_split and self._can_fuse_maxima(outputs.hidden_states):
            weight = lm_head.get_logits_model(self.model).lm_head.weight
            outputs.logits, outputs.logits_maxima = fused_head.compute_logits(
                outputs.hidden_states.contiguous(), weight, None, self.vocab_size
            )
        else:
            compute_logits(step)

    def _can_fuse_maxima(self, hidden_states: Tensor) -> bool:
        """Return whether the tensor-core matmul would compute the logits, with nothing after it."""
        model = lm_head.get_logits_model(self.model)
        return (
            1 < len(hidden_states) <= fused_head.MAX_ROWS
            and fused.supports_head_maxima(hidden_states)
            and self.masked_token_ids is None
            and lm_head.has_plain_logits(model, self.vocab_size)
            and model.logits_processor.can_run_kernel(model.lm_head, hidden_states)
            and not find_external_function(list_sampling_guards(self) + self._logits_guards)
        )

    def _drop_unused_metadata(self, step: StepContext) -> None:
        """Spare FlashAttention 3's three scheduling launches in a pass that does not need them."""
        names = {name for group in list_attention_groups(self) for name in group.layer_names}
        passes = [(length, state.attn_metadata) for length, state in step.draft_attention.items()]
        count = self.count_fused_attention
        for query_length, by_layer in [(step.query_length, step.attn_metadata), *passes]:
            layers = {name: by_layer[name] for name in names & by_layer.keys()}
            is_fused = count and count(step.num_reqs * query_length) == len(names)
            if is_fused and all(map(self._runs_own_attention, layers, layers.values())):
                for metadata in layers.values():
                    metadata.scheduler_metadata = None

    def _runs_own_attention(self, layer_name: str, metadata: Any) -> bool:
        """Return whether a layer with the fused attention runs its kernel for `metadata`."""
        layer = self.compilation_config.static_forward_context[layer_name]
        softmax = get_softmax(self.vllm_config, layer)
        return not isinstance(softmax, str) and is_decode_batch(metadata, softmax.max_query_len)


def _sample_and_advance(step: StepContext) -> None:
    runner, batch = step.runner, step.runner.batch_buffers
    if step.is_split and runner.sampler.needs_processors(runner.input_batch.idx_mapping_np):
        run_unfused_sampling(step)
        return
    step.outputs.sampled_token_ids = runner.sampler.launch_kernels(
        step.outputs.logits,
        step.req_indices,
        step.positions,
        batch.tensors,
        batch.logprobs,
        next_inputs=runner.input_buffers,
        maxima=step.outputs.logits_maxima,
    )
