"""vLLM's graph manager, extended with full-step graphs and full graphs for mixed batches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager

from vllm_plugin.steps.static_sampler import SamplerFeatures

FULL = CUDAGraphMode.FULL
# A graph holds the memory of its logits permanently, and a larger step hides the host's work.
MAX_FULL_STEP_REQUESTS = 256
type ModelOutput = Tensor | tuple[Tensor, list[Tensor]]
type ForwardFunction = Callable[[CUDAGraphMode], None]


@dataclass(frozen=True)
class StepDescriptor(BatchExecutionDescriptor):
    """The key of a full-step graph."""

    sampler_features: SamplerFeatures = SamplerFeatures.GREEDY


class _FullStepCapture(CudaGraphManager):
    """Supplies the functions to capture for full-step graphs.

    In the MRO it follows `ModelCudaGraphManager`, which creates `create_forward_fn`, and precedes
    `CudaGraphManager`, which calls it.
    """

    select_lora_case: Callable[[int], None]
    prepare_full_step: Callable[[StepDescriptor, Callable[[], ModelOutput] | None], ForwardFunction]

    def capture(self, create_forward_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Capture every planned graph, with `prepare_full_step` for each `StepDescriptor`."""

        def create_function(graph: BatchExecutionDescriptor) -> ForwardFunction:
            if not isinstance(graph, StepDescriptor):
                return create_forward_fn(graph)
            self.select_lora_case(graph.num_active_loras)
            if _get_decode_graph(graph) not in self.graphs:
                return self.prepare_full_step(graph, None)
            # The model has already run at this size, so warmup can skip it.
            return self.prepare_full_step(graph, partial(self._get_output, graph.num_tokens))

        super().capture(lambda graph: self.wrap_forward(create_function(graph)), *args, **kwargs)

    def wrap_forward(self, function: ForwardFunction) -> ForwardFunction:
        """Return what the device captures in place of `function`."""
        return function

    def _get_output(self, num_tokens: int) -> ModelOutput:
        return self.hidden_states[:num_tokens], [x[:num_tokens] for x in self.aux_hidden_states]


class StepGraphManager(cudagraph_utils.ModelCudaGraphManager, _FullStepCapture):
    """Plans, captures and replays the plugin's graphs beside vLLM's, in the same memory pool.

    Attributes:
        sampler_variants: Each decode size gets one full-step graph for each, cheapest first.
        captures_mixed_batches: Whether one full graph replaces each size's piecewise graphs.
        max_step_requests: The largest batch size for which a full step has a graph of its own.
        max_penalty_requests: The same, for a sampler with `SamplerFeatures.PENALTIES`.
        min_eager_step_size: From this size on, a full step has no graph of its own. It replays
            vLLM's decode graph, and launches its stages from Python.
        min_eager_split_size: The same for a step with `SamplerFeatures.SPLIT`.
    """

    cudagraph_mode: CUDAGraphMode
    sampler_variants: Sequence[SamplerFeatures] = ()
    captures_mixed_batches = False
    max_step_requests = max_penalty_requests = MAX_FULL_STEP_REQUESTS
    min_eager_step_size: float = float("inf")
    min_eager_split_size = 0
    _planned_eager_steps: Sequence[StepDescriptor] = ()
    _eager_steps: Mapping[StepDescriptor, ForwardFunction] = MappingProxyType({})

    def plan_graphs(self) -> None:
        """Rebuild the dispatch tables and the capture order from the current settings."""
        for table in (self._candidates, self._decode_descs, self._capture_descs):
            table.clear()
        graphs, configured_mode = [], self.cudagraph_mode
        full_modes = [FULL, CUDAGraphMode.FULL_DECODE_ONLY]
        for mode in full_modes if self.captures_mixed_batches else [configured_mode]:
            self.cudagraph_mode = mode
            self._init_candidates()
            graphs += self._capture_descs.pop(FULL, [])
        self.cudagraph_mode = configured_mode
        # In the mode FULL, decode batches have no sizes of their own.
        decode_graphs = [graph for graph in graphs if graph.uniform_token_count] or graphs
        length = self.decode_query_len
        steps = [
            StepDescriptor(
                FULL, size * length, size, length, num_active_loras=count, sampler_features=features
            )
            for size in {g.num_reqs for g in decode_graphs if g.num_tokens == g.num_reqs * length}
            for features in self.sampler_variants
            for count in self.lora_capture_cases
        ]
        self._planned_eager_steps = []
        for step in steps:
            is_split = SamplerFeatures.SPLIT in step.sampler_features
            min_eager_size = self.min_eager_split_size if is_split else self.min_eager_step_size
            if step.num_tokens >= min_eager_size and _get_decode_graph(step) in graphs:
                self._planned_eager_steps.append(step)
            elif step.num_reqs <= self._get_max_requests(step.sampler_features):
                graphs.append(step)
        graphs.sort(key=lambda graph: -graph.num_tokens)
        # The largest graph of each kind goes first, so that the others reuse its pool memory.
        largest = {_get_kind(graph): graph for graph in reversed(graphs)}.values()
        if graphs:
            self._capture_descs[FULL] = sorted(graphs, key=lambda graph: graph not in largest)

    def _get_max_requests(self, features: SamplerFeatures) -> int:
        """Return the largest batch size that has a graph for the sampler `features`."""
        if SamplerFeatures.PENALTIES in features and SamplerFeatures.SPLIT not in features:
            return min(self.max_step_requests, self.max_penalty_requests)
        return self.max_step_requests

    def capture(self, *args: Any, **kwargs: Any) -> None:
        """Capture the planned graphs or, for vLLM's memory estimate, a sample of each kind."""
        samples = self._capture_mem_samples
        if samples is None or not (self.sampler_variants or self.captures_mixed_batches):
            super().capture(*args, **kwargs)
            self._eager_steps = {
                step: self.prepare_full_step(step, partial(self._replay_decode_graph, step))
                for step in self._planned_eager_steps
            }
            return
        # vLLM counts its second sample once for every graph, so that one must not grow the pool.
        kinds = set(map(_get_kind, self._capture_descs.get(FULL, [])))
        self._max_full_descs_to_capture = len(kinds) + 1
        super().capture(*args, **kwargs)
        del samples[:-2]

    def release_graphs(self) -> None:
        """Drop the graphs, and the full steps that replay them."""
        super().release_graphs()
        self._eager_steps = {}

    def set_enabled(self, is_enabled: bool) -> None:
        """Set whether `dispatch` selects graphs. Only for a manager that has full graphs."""
        self._graphs_captured = is_enabled and bool(self.graphs)

    def get_full_step_sizes(self) -> list[int]:
        """Return the batch sizes that have a full step, in ascending order."""
        graphs = *self.graphs, *self._eager_steps
        return sorted({g.num_reqs for g in graphs if isinstance(g, StepDescriptor)})

    def find_full_step(
        self, num_reqs: int, features: SamplerFeatures, num_active_loras: int = 0
    ) -> StepDescriptor | None:
        """Return the graph of the size that a fallback step would be padded to, if captured."""
        length = self.decode_query_len
        padded = self.dispatch(
            num_reqs, num_reqs * length, length, num_active_loras, max_query_len=length
        )
        shape = padded.num_tokens, padded.num_reqs, length
        graph = StepDescriptor(
            padded.cg_mode, *shape, num_active_loras=num_active_loras, sampler_features=features
        )
        return graph if graph in self.graphs or graph in self._eager_steps else None

    def replay_full_step(self, graph: StepDescriptor) -> None:
        """Replay `graph` once. Its results are in the stages' buffers."""
        if run_step := self._eager_steps.get(graph):
            run_step(CUDAGraphMode.NONE)
        else:
            CudaGraphManager.run_fullgraph(self, graph)

    def _replay_decode_graph(self, step: StepDescriptor) -> Tensor:
        return self.run_fullgraph(_get_decode_graph(step))


class BoundedPadding(CudaGraphManager):
    """Runs a batch without a graph rather than pad it by more than `max_padding_tokens`."""

    max_padding_tokens: float

    def dispatch(self, num_reqs: int, num_tokens: int, *args: Any, **kwargs: Any) -> Any:
        """Return the descriptor of the graph for a batch, or one with the mode NONE."""
        graph = super().dispatch(num_reqs, num_tokens, *args, **kwargs)
        if graph.num_tokens - num_tokens <= self.max_padding_tokens:
            return graph
        return BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens, num_reqs)


class BoundedPaddingGraphManager(BoundedPadding, StepGraphManager):
    """The graph manager of a target model on a device that limits padding."""


def _get_decode_graph(step: StepDescriptor) -> BatchExecutionDescriptor:
    """Return the key of vLLM's graph for the forward pass of `step`."""
    shape = step.num_tokens, step.num_reqs, step.uniform_token_count
    return BatchExecutionDescriptor(FULL, *shape, num_active_loras=step.num_active_loras)


def _get_kind(graph: BatchExecutionDescriptor) -> tuple[object, ...]:
    """Return what, other than its size, determines a graph's memory use."""
    return (
        graph.uniform_token_count,
        graph.num_active_loras,
        getattr(graph, "sampler_features", None),
    )
