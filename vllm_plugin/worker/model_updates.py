"""Bring a worker's graphs up to date after its model has changed."""

import time

import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_worker import Worker

from vllm_plugin.capture.weights import WeightAddresses
from vllm_plugin.features.predicates import uses_moe_data_parallelism
from vllm_plugin.log import logger
from vllm_plugin.lora import runs_on_plugin_ops
from vllm_plugin.patches import change_detection, gc_freeze
from vllm_plugin.ranks import gather_tp_ranks
from vllm_plugin.steps.code_monitor import CodeChange
from vllm_plugin.steps.runner import StepRunner


def _get_recapture_unsupported_reason(config: VllmConfig) -> str | None:
    if config.lora_config is not None and not runs_on_plugin_ops(config):
        return "capture would unload the LoRA adapters"
    if uses_moe_data_parallelism(config):
        return "data-parallel ranks would have to capture at the same time"
    return None


class ModelUpdateMonitor:
    """Checks the model for changes before the first step after a worker RPC.

    It does not check when the RPC returns, because an update can take several calls, and weights
    may be offloaded between them.
    """

    def __init__(self, worker: Worker) -> None:
        change_detection.count_worker_calls()
        self._worker = worker
        self._runner: StepRunner = worker.model_runner
        self._call_count = change_detection.call_count
        self._unsupported_reason = _get_recapture_unsupported_reason(worker.vllm_config)
        self._weights = self._record_weights()
        self._needs_capture = False
        # The user's own code can then reach the model without any call.
        backend = worker.parallel_config.distributed_executor_backend
        is_local = backend in ("uni", "external_launcher")
        self._is_in_process = is_local and not change_detection.is_engine_core_process()

    def update_graphs(self, scheduled: SchedulerOutput | None) -> None:
        """Release or capture again the graphs that a change has invalidated.

        Call on every rank before a step. `scheduled` is None for a dummy batch.
        """
        needs_check = was_called = self._call_count != change_detection.call_count
        if scheduled is not None:
            was_idle = self._is_in_process and not scheduled.scheduled_cached_reqs.req_ids
            needs_check = (was_called or was_idle) and scheduled.total_num_scheduled_tokens > 0
        # Until such an update ends, vLLM keeps the storages that graphs read outside the model.
        if needs_check and not self._worker._weight_update_active:
            self._call_count = change_detection.call_count
            self._synchronize_graphs(was_called)

    def _record_weights(self) -> WeightAddresses:
        models = self._runner.get_model(), self._runner.get_draft_model()
        return WeightAddresses(
            [model for model in models if model is not None],
            # A model may replace a cache of its own, which must not disable graphs permanently.
            parameters_only=self._unsupported_reason is not None,
        )

    def _synchronize_graphs(self, was_called: bool) -> None:
        runner, moved, error = self._runner, None, None
        if (was_called or self._weights.may_have_moved()) and self._weights.find_moved_tensor():
            try:
                self._weights.restore_layouts()
            except RuntimeError as layout_error:
                error = str(layout_error)
            moved = self._weights.find_moved_tensor()
        # Capture runs collectives, and a call may have changed the model on one rank only.
        monitor = runner.code_monitor
        status = error, moved, monitor.find_change(), monitor.find_change(include_addresses=False)
        errors, names, changes, code_changes = zip(*gather_tp_ranks(status), strict=True)
        if error := next(filter(None, errors), None):
            self._call_count = -1
            raise RuntimeError(error)
        moved = next(filter(None, names), None)
        if was_called or moved:
            with torch.inference_mode():
                runner.refresh_derived_weights()
                for layer in runner.compilation_config.static_forward_context.values():
                    if hasattr(layer, "refresh_derived_weights"):
                        layer.refresh_derived_weights()
            # A dummy run or a wake-up may have overwritten the inputs of the next full-step graph.
            runner.reload_batch()
        if moved:
            self._weights = self._record_weights()
            if runner.needs_cudagraph_capture():
                logger.info("The weight %s has moved, so every graph is released.", moved)
                runner.release_graphs()
                self._needs_capture = True
        monitor.shared_change = max(code_changes if self._needs_capture else changes)
        # A graph would capture a hook on the model's forward pass, and outlive it.
        if self._needs_capture and monitor.shared_change is not CodeChange.FORWARD:
            self._needs_capture = False
            self._capture_graphs()

    def _capture_graphs(self) -> None:
        start_time, reason = time.perf_counter(), self._unsupported_reason
        if reason is None:
            # A memory pool is freed with its last graph.
            self._worker.elastic_ep_executor._switch_to_fresh_graph_pool()
            try:
                with gc_freeze.keep_imports_frozen():
                    self._runner.recapture_model()
            except RuntimeError as error:
                logger.debug("Capture raised:", exc_info=error)
                reason = f"capture failed: {error}"
            reason = next(filter(None, gather_tp_ranks(reason)), None)
        if reason is None:
            logger.info("Captured the graphs again in %.1f s.", time.perf_counter() - start_time)
            return
        self._runner.release_graphs()
        logger.warning(
            "Serving without graphs since a weight moved, because %s. An update in place "
            "(`parameter.data.copy_`) keeps the graphs.",
            reason,
        )
