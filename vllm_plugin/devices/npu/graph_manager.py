"""vLLM's graph manager, which retries capture within the limits of the NPU and the model."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CUDAGraphMode

from vllm_plugin.compiler.compiled_model import CompiledModel
from vllm_plugin.compiler.executable import Executable
from vllm_plugin.devices.npu.attention import BLOCK_SIZE
from vllm_plugin.devices.npu.capture_sizes import get_max_graph_count, subsample_capture_sizes
from vllm_plugin.devices.npu.graphs import CaptureError, NpuGraphs, is_stream_limit_error
from vllm_plugin.devices.npu.host_sync import HostSyncDetector
from vllm_plugin.devices.npu.install import UNLIMITED_DRIVER, has_stream_limit
from vllm_plugin.devices.npu.task_queue import format_mode_remedy, guard_phase
from vllm_plugin.log import logger
from vllm_plugin.ranks import gather_stage_ranks
from vllm_plugin.steps.graph_manager import BoundedPaddingGraphManager, ForwardFunction
from vllm_plugin.worker.warmup import get_planned_sizes

# The other streams stay free, because the driver or HCCL may need them later.
USABLE_STREAM_FRACTION = 0.9


class _Failure(NamedTuple):
    """Why a rank stopped capturing.

    Attributes:
        graph_count: The number of graphs that it held when it ran out of streams.
        reason: Why the model cannot be captured, or None if the rank ran out of streams.
        fallback_mode: The mode to continue with, if there is a `reason`.
    """

    graph_count: int = 0
    reason: str | None = None
    fallback_mode: CUDAGraphMode = CUDAGraphMode.NONE


class _CaptureStopped(Exception):
    """Ends a capture on the `_Failure` that all ranks have agreed on, which is its argument."""


def remove_full_graphs(mode: CUDAGraphMode) -> CUDAGraphMode:
    """Return `mode` with only its piecewise graphs, if it has any."""
    return CUDAGraphMode.PIECEWISE if mode.has_piecewise_cudagraphs() else CUDAGraphMode.NONE


class NpuGraphManager(BoundedPaddingGraphManager):
    """Captures as many graphs as the NPU has streams for, and only of code that can be captured.

    Attributes:
        max_padding_tokens: Each padding token needs its own slot in the KV cache's null block.
        device_graphs: The owner of every NPU graph, set by the runner.
        compiled_models: The worker's compiled models, set by the runner.
        capture_draft_graphs: Plans and captures the graphs of the draft model, if there is one.
    """

    max_padding_tokens = BLOCK_SIZE
    device_graphs: NpuGraphs
    compiled_models: Sequence[CompiledModel]
    capture_draft_graphs: Callable[[], None] | None = None

    @guard_phase("graph capture", format_mode_remedy(CUDAGraphMode.NONE))
    def capture(self, *args: Any, **kwargs: Any) -> None:
        """Capture the planned graphs, and after a failure retry with fewer sizes or kinds.

        How many graphs fit depends on the driver, the NPU model and the number of ranks.
        """
        self._is_forward_checked = False
        if any(gather_stage_ranks(has_stream_limit())):
            cause = f"A driver before HDK {UNLIMITED_DRIVER} has too few streams for every graph"
            self._reduce_sizes(get_max_graph_count(self.vllm_config.parallel_config), cause)
        while (failure := self._try_capture(*args, **kwargs)) is not None:
            self._release_all_graphs()
            if failure.reason is None:
                cause = f"The NPU ran out of streams after {failure.graph_count} graphs"
                max_graphs = int(failure.graph_count * USABLE_STREAM_FRACTION)
                if not self._reduce_sizes(max_graphs, cause):
                    self._fall_back(_Failure(reason=f"its graphs need too many streams ({cause})"))
            else:
                self._fall_back(failure)

    def _try_capture(self, *args: Any, **kwargs: Any) -> _Failure | None:
        """Capture, and return the same failure on every rank if any rank has one."""
        failure = None
        try:
            super().capture(*args, **kwargs)
            if self.capture_draft_graphs:
                self._is_forward_checked = False
                self.capture_draft_graphs()
        except _CaptureStopped as stop:
            return stop.args[0]
        except CaptureError as error:
            mode = self.cudagraph_mode
            mode = remove_full_graphs(mode) if mode.has_full_cudagraphs() else CUDAGraphMode.NONE
            failure = _Failure(reason=f"its capture failed ({error})", fallback_mode=mode)
        except RuntimeError as error:
            if not is_stream_limit_error(error):
                raise
            failure = _Failure(len(self.device_graphs))
        return _agree_on_failure(failure)

    def _warmup_for_capture(self, forward_fn: ForwardFunction) -> None:
        """Warm up, and check the first forward pass for host synchronisations.

        Unlike a capture, warmup runs collectives, which a rank that has stopped would never join.
        """
        _stop_if_any_rank_failed(None)
        super()._warmup_for_capture(forward_fn)
        if not self._is_forward_checked:
            self._is_forward_checked = True
            _stop_if_any_rank_failed(self._check_host_syncs(forward_fn))

    def _check_host_syncs(self, forward_fn: ForwardFunction) -> _Failure | None:
        """Run the warmed `forward_fn` eagerly, and return a failure if a graph would synchronise.

        A synchronisation during a capture invalidates it, and may leave the stream unusable.
        """
        with HostSyncDetector(self.compilation_config.splitting_ops or ()) as detector:
            forward_fn(CUDAGraphMode.NONE)
        if op := detector.first_op_in_piece:
            mode = CUDAGraphMode.NONE
        elif (op := detector.first_op) and self.cudagraph_mode.has_full_cudagraphs():
            mode = remove_full_graphs(self.cudagraph_mode)
        else:
            return None
        reason = f"its forward pass synchronises with the host in {op}"
        return _Failure(reason=reason, fallback_mode=mode)

    def _fall_back(self, failure: _Failure) -> None:
        logger.warning(
            "Serving the model with cudagraph_mode %s instead of %s, because %s.",
            failure.fallback_mode.name,
            self.cudagraph_mode.name,
            failure.reason,
        )
        self.compilation_config.cudagraph_mode = self.cudagraph_mode = failure.fallback_mode
        self.plan_graphs()

    def _list_executables(self) -> list[Executable]:
        return [each for model in self.compiled_models for each in model.executables.values()]

    def _release_all_graphs(self) -> None:
        self.device_graphs.release()
        self.release_graphs()
        CUDAGraphWrapper.clear_all_graphs()
        if self._capture_mem_samples:
            self._capture_mem_samples.clear()
        for executable in self._list_executables():
            executable.report.captured_sizes = []
        gc.collect()
        torch.accelerator.empty_cache()

    def _reduce_sizes(self, max_graphs: int, cause: str) -> bool:
        """Plan only the sizes that fit in `max_graphs`, and return whether that removed any."""
        piece_counts = [
            max((each.num_pieces for each in model.executables.values()), default=1)
            for model in self.compiled_models
        ]
        num_drafts, query_lens = int(bool(self.capture_draft_graphs)), self.decode_max_reqs
        num_pieces = sum(piece_counts) if num_drafts else max(piece_counts, default=1)
        graph_counts = Counter(g.num_reqs for g in self._capture_descs.get(CUDAGraphMode.FULL, []))
        # A draft model has a prefill graph for each of the target's, and a decode graph.
        num_draft_graphs = 2 * num_drafts * len(query_lens) * len(self.lora_capture_cases)
        planned = get_planned_sizes(self, CUDAGraphMode.PIECEWISE), sorted(graph_counts)
        piecewise, decode = subsample_capture_sizes(
            *planned,
            num_pieces=num_pieces * len(self.lora_capture_cases),
            num_variants=max(graph_counts.values(), default=1) + num_draft_graphs,
            max_graphs=max_graphs,
        )
        if (piecewise, decode) == planned:
            return False
        message = "%s. Capturing fewer sizes: %s piecewise and %s for decode."
        logger.warning(message, cause, piecewise, decode)
        # Stored in the config, because memory profiling and serving each build a manager from it.
        config = self.compilation_config
        config.prefill_cudagraph_capture_token_sizes = piecewise
        config.decode_cudagraph_capture_request_sizes = decode
        decode_tokens = (size * query_len for size in decode for query_len in query_lens)
        config.cudagraph_capture_sizes = sorted({*piecewise, *decode_tokens})
        self.plan_graphs()
        return True


def _agree_on_failure(failure: _Failure | None) -> _Failure | None:
    """Return, on every rank, the failure with the lowest `graph_count` of all ranks, or None."""
    failures = [each for each in gather_stage_ranks(failure) if each is not None]
    return min(failures, key=lambda each: each.graph_count, default=None)


def _stop_if_any_rank_failed(failure: _Failure | None) -> None:
    if (agreed := _agree_on_failure(failure)) is not None:
        raise _CaptureStopped(agreed)
