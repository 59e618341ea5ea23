"""vLLM's V2 model runner, which replays one full-step graph for each step of a decode batch."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.attn_utils import get_attn_cg_support
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager, make_cudagraph_stats

from vllm_plugin.capture.device import GraphDevice
from vllm_plugin.config import get_resolved_settings
from vllm_plugin.log import logger
from vllm_plugin.lora.runner import LoraRunner
from vllm_plugin.patches.instance_overrides import replace_class
from vllm_plugin.report import Report
from vllm_plugin.steps import (
    eligibility,
    fallback,
    guards,
    multi_step,
    self_check,
    speculative_check,
    speculative_step,
)
from vllm_plugin.steps.block_writes import append_blocks, map_kernel_blocks
from vllm_plugin.steps.code_monitor import CodeChange, CodeMonitor
from vllm_plugin.steps.decode_stages import list_decode_stages
from vllm_plugin.steps.fallback import FallbackReason
from vllm_plugin.steps.full_step import (
    BatchBuffers,
    StepContext,
    list_host_outputs,
    prepare_full_step,
)
from vllm_plugin.steps.graph_manager import StepDescriptor, StepGraphManager
from vllm_plugin.steps.latent_metadata import adapt_latent_builders
from vllm_plugin.steps.logprobs import fits_logprobs_buffer, merge_logprobs
from vllm_plugin.steps.multi_step import AsyncMultiStepOutput, MultiStepOutput
from vllm_plugin.steps.multimodal import clear_deepstack_embeddings, list_multimodal_stages
from vllm_plugin.steps.recurrent_state import has_moving_states, list_attention_groups
from vllm_plugin.steps.split_step import finish_split_step
from vllm_plugin.steps.static_sampler import SamplerFeatures, get_required_features


class StepRunner(LoraRunner):
    """Runs a batch as full steps where it can, and otherwise as vLLM's fallback steps.

    Attributes:
        stages: What a full-step graph contains besides the forward pass. Extend it before capture.
        check_case: Compares one full-step graph with fallback steps, at start-up.
        batch_buffers: The graphs' static inputs. It exists once full-step graphs are captured.
        split_steps: The context of each step with `SamplerFeatures.SPLIT`.
        input_batch: vLLM's description of the loaded batch, as of its first step.
        _fallback_reason: Why no batch can take full steps: a `FallbackReason`, or the name of a
            feature or mode of the engine.
        _request_ids: The latest decode batch. Empty if the next step must select its graph anew.
        _selection: That batch's graph, or the reason that it has none.
        _split_groups: The attention groups whose backend splits a KV block into smaller ones.
    """

    manager_class = StepGraphManager
    cudagraph_manager: StepGraphManager

    def __init__(
        self, config: VllmConfig, device: torch.device, graphs: GraphDevice, report: Report
    ) -> None:
        super().__init__(config, device)
        self.graphs, self._report = graphs, report
        self.stages = list_decode_stages(self.input_buffers.input_ids)
        self.check_case = self_check.check_case
        if self.speculator:
            self.stages = speculative_step.SpeculativeStages(self).list_stages()
            self.check_case = speculative_check.check_case
        self.stages += list_multimodal_stages(self)
        self._fallback_reason: str | None = FallbackReason.NO_GRAPHS
        self._request_ids: list[str] = []
        self._selection: StepDescriptor | str = FallbackReason.PREFILL
        self._pending_output: AsyncMultiStepOutput | ModelRunnerOutput | None = None
        self.split_steps: dict[StepDescriptor, StepContext] = {}
        self._step_awaiting_bitmask: StepContext | None = None
        self._before_replay: Callable[[], object] | None = None
        self._logits_guards: list[guards.Guard] = []
        self.code_monitor = CodeMonitor()

    @property
    def has_full_step_graphs(self) -> bool:
        """Whether full-step graphs are captured and have not failed the self-check."""
        return not self._fallback_reason and bool(self.cudagraph_manager.get_full_step_sizes())

    def get_sampler_variants(self) -> Sequence[SamplerFeatures]:
        """Return the samplers to capture for each size, cheapest first. Each adds a graph."""
        return (SamplerFeatures.ALL,)

    def map_slots(self, req_indices: Tensor, query_starts: Tensor, positions: Tensor) -> None:
        """Compute the KV cache slot of each row of a full step, inside its graph."""
        num_tokens = len(positions)
        self.block_tables.compute_slot_mappings(req_indices, query_starts, positions, num_tokens)

    def prepare_host_metadata(self) -> None:
        """Update, before a replay, the attention metadata that the device reads from the host."""

    def advance_host_metadata(self) -> None:
        """Advance, after a replay, the attention metadata that the device reads from the host."""

    def wrap_draft_forward(self, function: Callable[..., None]) -> Callable[..., None]:
        """Return what the device captures in place of the draft's forward `function`."""
        return function

    def refresh_derived_weights(self) -> None:
        """Recompute in place the tensors that the device derives from weights."""

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        """Initialize the KV cache and the graph manager, and decide which graphs to capture."""
        super().initialize_kv_cache(*args, **kwargs)
        replace_class(self.cudagraph_manager, self.manager_class)
        adapt_latent_builders(self)
        self._has_moving_states = has_moving_states(self.kv_cache_config)
        self._split_groups = [g for g in list_attention_groups(self) if g.kernel_block_size]
        manager, config = self.cudagraph_manager, self.vllm_config
        manager.captures_mixed_batches = (
            eligibility.can_capture_mixed_batches(config)
            and not fallback.get_model_fallback_reason(self)
            and get_attn_cg_support(self.attn_groups, config).min_cg_support
            == AttentionCGSupport.ALWAYS
        )
        if not get_resolved_settings(config).whole_steps:
            self._fallback_reason = FallbackReason.DISABLED
        elif manager.cudagraph_mode.decode_mode() != CUDAGraphMode.FULL:
            self._fallback_reason = f"cudagraph_mode {manager.cudagraph_mode}"
        else:
            feature = eligibility.get_full_step_fallback_reason(config)
            self._fallback_reason = (
                feature
                or speculative_step.get_speculation_fallback_reason(self)
                or fallback.get_model_fallback_reason(self)
            )

    def capture_model(self, **options: Any) -> int:
        """Capture vLLM's graphs and the full-step graphs, and return the bytes that they use."""
        manager = self.cudagraph_manager
        had_full_steps, manager.sampler_variants = bool(manager.sampler_variants), ()
        self.split_steps = {}
        if self._fallback_reason is None:
            self._fallback_reason, self._logits_guards = fallback.inspect_model_calls(self)
        if self._fallback_reason is None:
            self.batch_buffers = BatchBuffers(self.sampler, self.max_num_reqs, self.device)
            manager.sampler_variants = *self.get_sampler_variants(), SamplerFeatures.ANY
            if self.speculator:
                speculative_step.limit_graphs(self, manager)
            manager.select_lora_case = self.select_lora_case
            manager.prepare_full_step = partial(prepare_full_step, self)
        elif not options.get("profile_only"):
            logger.info("Full-step graphs are disabled because of %s.", self._fallback_reason)
        if manager.sampler_variants or had_full_steps or manager.captures_mixed_batches:
            manager.plan_graphs()
        self.reload_batch()
        memory_bytes = super().capture_model(**options)
        self._report.steps.captured_sizes = manager.get_full_step_sizes()
        return memory_bytes

    def release_graphs(self) -> None:
        """Release every graph, so that steps launch their kernels until `recapture_model`."""
        torch.accelerator.synchronize()
        speculator_members = vars(self.speculator).values() if self.speculator else ()
        for manager in (self.cudagraph_manager, *speculator_members):
            if isinstance(manager, CudaGraphManager):
                manager.release_graphs()
        CUDAGraphWrapper.clear_all_graphs()
        if self.model_state.supports_mm_inputs:
            self.model_state.encoder_runner.clear()
        self.reload_batch()
        self._report.steps.captured_sizes = []

    def recapture_model(self) -> None:
        """Capture again after `release_graphs`. Running requests and the KV cache are kept."""
        if self.code_monitor.shared_change:
            # Code that a user has patched in may have to run at every step.
            self._fallback_reason = self._fallback_reason or FallbackReason.CHANGED_CODE
        self.code_monitor = CodeMonitor()
        self.capture_model()
        torch.accelerator.synchronize()
        self.monitor_code()
        self._report.recaptures += 1

    def monitor_code(self) -> None:
        """Record the Python state that the graphs depend on, to compare it before each batch."""
        has_steps = self.has_full_step_graphs
        has_forward = has_steps or self.cudagraph_manager.captures_mixed_batches
        self.code_monitor = CodeMonitor(
            guards.list_forward_guards(self) if has_forward else (),
            guards.list_sampling_guards(self) + self._logits_guards if has_steps else (),
        )

    def shutdown(self) -> None:
        """Drop the guards, which refer to the model, so that vLLM can free its memory."""
        self._logits_guards, self.code_monitor, self.split_steps = [], CodeMonitor(), {}
        super().shutdown()

    def reload_batch(self) -> None:
        """Make the next step select its graph and load its inputs, as for a new batch."""
        self._request_ids = []

    def check_full_step_graphs(self) -> None:
        """Compare full-step graphs with fallback steps, and disable them if any rank differs."""
        if not self.has_full_step_graphs:
            return
        start_time = time.perf_counter()
        with self._report.time_phase("self_check"):
            error = self_check.check_full_steps(self)
        if error is None:
            seconds = time.perf_counter() - start_time
            logger.info("Full-step graphs passed their self-check in %.3f s.", seconds)
            return
        if get_tp_group().is_first_rank:
            logger.warning("Full-step graphs failed their self-check and are disabled: %s", error)
        self._fallback_reason, self._pending_output = FallbackReason.SELF_CHECK_FAILED, None
        self._report.steps.self_check_error, self._report.steps.captured_sizes = error, []

    @contextmanager
    def enter_self_check(self, use_graphs: bool, barrier: Callable[[], object]) -> Iterator[None]:
        """Call `barrier` before each replay, and take only fallback steps unless `use_graphs`."""
        reason, self._before_replay = self._fallback_reason, barrier
        self._fallback_reason = reason if use_graphs else FallbackReason.SELF_CHECK_RUNNING
        try:
            yield
        finally:
            self._fallback_reason, self._before_replay = reason, None

    def execute_model(self, scheduled: SchedulerOutput, *args: Any, **options: Any) -> Any:
        """Launch the steps of `scheduled`. `sample_tokens` returns their output."""
        start_time, num_steps = time.perf_counter(), multi_step.get_num_steps(scheduled)
        request_ids = list(scheduled.num_scheduled_tokens)
        is_decode = multi_step.has_uniform_steps(scheduled, self.num_speculative_steps)
        monitor = self.code_monitor
        if monitor.update_change():
            self.reload_batch()
            self.cudagraph_manager.set_enabled(monitor.change is not CodeChange.FORWARD)
        reason = self._fallback_reason or (FallbackReason.CHANGED_CODE if monitor.change else None)
        is_new_batch = request_ids != self._request_ids
        if not is_decode or scheduled.scheduled_new_reqs or options.get("dummy_run"):
            self._selection = reason or FallbackReason.PREFILL
        elif is_new_batch:
            self._selection = reason or self._select_graph(scheduled)
        # Unlike the other reasons, a prefill can end while the batch keeps its requests.
        self._request_ids = [] if self._selection is FallbackReason.PREFILL else request_ids
        if isinstance(self._selection, StepDescriptor):
            return self._run_full_steps(scheduled, self._selection, is_new_batch, start_time)
        if request_ids and not options.get("dummy_run"):
            self._report.record_fallback_steps(str(self._selection), num_steps)
        if num_steps > 1:
            return self._run_fallback_steps(scheduled)
        return super().execute_model(scheduled, *args, **options)

    def prepare_inputs(
        self, scheduled: SchedulerOutput, state: Any, graph: Any, *args: Any, **options: Any
    ) -> Any:
        """Prepare the inputs of a step, and count it if it is a fallback step."""
        if not isinstance(graph, StepDescriptor):
            self._report.record_step(graph.num_tokens, graph.cg_mode.name.lower())
        clear_deepstack_embeddings(self.model)
        return super().prepare_inputs(scheduled, state, graph, *args, **options)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        """Return the output that `execute_model` has already sampled, or else sample."""
        output, self._pending_output = self._pending_output, None
        if step := self._step_awaiting_bitmask:
            self._step_awaiting_bitmask = None
            assert isinstance(output, AsyncMultiStepOutput)
            finish_split_step(step, grammar_output)
            output.copies.extend(map(async_copy_to_np, self._output_buffers))
            output.timer.stop()
        if output:
            return output
        state = self.execute_model_state
        output = super().sample_tokens(grammar_output)
        if state and not state.num_spec_tokens_to_schedule and self.get_draft_model():
            # vLLM has filled it with -1, which a later batch would embed in its padding rows.
            self.speculator.draft_tokens.zero_()
        return output

    def _select_graph(self, scheduled: SchedulerOutput) -> StepDescriptor | FallbackReason:
        """Return the graph for a batch with uniform steps, or why there is none."""
        requests, manager = scheduled.scheduled_cached_reqs, self.cudagraph_manager
        req_indices = np.array([self.req_states.req_id_to_index[key] for key in requests.req_ids])
        if (self.req_states.prefill_len.np[req_indices] > requests.num_computed_tokens).any():
            return FallbackReason.PREFILL
        if not fits_logprobs_buffer(self.sampler, req_indices):
            return FallbackReason.LOGPROBS
        required = get_required_features(self.sampler, req_indices)
        if scheduled.has_structured_output_requests:
            required |= SamplerFeatures.SPLIT
        covering = [variant for variant in manager.sampler_variants if required in variant]
        if self.speculator and not covering:
            return FallbackReason.SPECULATIVE_SAMPLING
        lora_count = self.count_active_loras(requests.req_ids)
        graphs = (manager.find_full_step(len(req_indices), each, lora_count) for each in covering)
        return next(filter(None, graphs), FallbackReason.BATCH_SIZE)

    def _run_fallback_steps(self, scheduled: SchedulerOutput) -> None:
        """Run a multi-step batch whose graph became invalid after it was scheduled."""
        outputs = []
        for step in multi_step.split_steps(scheduled):
            super().execute_model(step)
            # vLLM reuses a UVA buffer two steps later, so each step must finish first.
            outputs.append(super().sample_tokens(None).get_output())
        self._pending_output = multi_step.merge_outputs(outputs, merge_logprobs(outputs))

    def _run_full_steps(
        self, scheduled: SchedulerOutput, graph: StepDescriptor, is_new: bool, start_time: float
    ) -> None:
        """Replay `graph` once for each step. `is_new` says that the batch has changed."""
        if scheduled.finished_req_ids or scheduled.preempted_req_ids:
            self.finish_requests(scheduled)
        self.free_states(scheduled)
        block_ids = scheduled.scheduled_cached_reqs.new_block_ids
        if is_new or (self._has_moving_states and any(block_ids)):
            self._load_batch(scheduled, graph)
        else:
            self._update_block_tables(scheduled, graph)
        num_steps = multi_step.get_num_steps(scheduled)
        split_step = self.split_steps.get(graph)
        copies, timer = [], self.graphs.start_timer()
        for _ in range(num_steps):
            if self._before_replay:
                self._before_replay()
            self.prepare_host_metadata()
            self.cudagraph_manager.replay_full_step(graph)
            self.advance_host_metadata()
            if scheduled.has_structured_output_requests:  # Such a batch has one step.
                self._step_awaiting_bitmask = split_step
                break
            if split_step:
                finish_split_step(split_step, None)
            for buffer in self._output_buffers:
                copies.append(async_copy_to_np(buffer))
        else:
            timer.stop()
        output = MultiStepOutput(self._request_ids, launch_seconds=time.perf_counter() - start_time)
        if self.observability_config.cudagraph_metrics:
            output.cudagraph_stats = make_cudagraph_stats(graph, self.input_batch.num_tokens)
        self._pending_output = AsyncMultiStepOutput(output, self._host_outputs, copies, timer)
        self._report.record_full_steps(graph.num_tokens, num_steps)

    def _load_batch(self, scheduled: SchedulerOutput, graph: StepDescriptor) -> None:
        """Prepare the first step of a new batch with vLLM's code. Each replay prepares the next."""
        self.draft_tokens_handler.begin_step(scheduled)
        self.update_requests(scheduled)
        self.block_tables.apply_staged_writes()
        first_step = next(multi_step.split_steps(scheduled))
        state, _ = self.gather_batch_req_state(first_step, dummy_run=False)
        batch = self.input_batch = self.prepare_inputs(first_step, state, graph, num_active_loras=0)
        (tables, slots), cache = self.prepare_attn(batch), self.kv_cache_config
        num_computed_tokens = self.req_states.num_computed_tokens.gpu
        self.model_state.preprocess_state(batch, tables, cache, num_computed_tokens)
        self.model_state.prepare_attn(batch, graph.cg_mode, tables, slots, self.attn_groups, cache)
        self.model_state.prepare_inputs(batch, self.req_states)  # M-RoPE positions.
        self.batch_buffers.load_batch(batch.idx_mapping_np)
        self._host_outputs = list_host_outputs(self.stages, self.batch_buffers)
        self._host_req_indices = batch.idx_mapping_np.tolist()
        self._output_buffers = [output.buffer[: batch.num_reqs] for output in self._host_outputs]

    def _update_block_tables(self, scheduled: SchedulerOutput, graph: StepDescriptor) -> None:
        """Add the new KV blocks of the loaded batch.

        A replay reads none of the host's token counts, and vLLM sets them for the next other batch.
        """
        tables, block_ids = self.block_tables, scheduled.scheduled_cached_reqs.new_block_ids
        if (
            tables.has_sliding_window_groups
            or tables.redirect_writes_to_null_block
            or scheduled.kv_cache_block_copies
        ):
            self.update_requests(scheduled)
            if any(block_ids):
                tables.apply_staged_writes()
            # This also masks the blocks behind a window, which another request may own by now.
            num_computed_tokens = self.req_states.num_computed_tokens.gpu
            tables.gather_block_tables(
                self.input_batch.idx_mapping,
                graph.num_reqs,
                num_computed_tokens=num_computed_tokens,
            )
            map_kernel_blocks(self._split_groups, tables, graph.num_reqs)
            return
        indices = self._host_req_indices
        if new_blocks := [(row, indices[row], ids) for row, ids in enumerate(block_ids) if ids]:
            append_blocks(tables, new_blocks)
            map_kernel_blocks(self._split_groups, tables, graph.num_reqs)
        if scheduled.new_block_ids_to_zero:
            self.kv_block_zeroer.zero_block_ids(scheduled.new_block_ids_to_zero)
