"""The device work of one decode step, as a list of stages around the model's forward pass.

A feature adds a `Stage` to the list in `StepRunner.stages`. Stages use vLLM's own kernels and
buffers, so a fallback step can follow any full step. On an accelerator, the Python of a stage may
run only during warmup and capture: a stage must not read device values on the host, and must keep
whatever outlives a step in static buffers.
"""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.utils import torch_utils
from vllm.utils.math_utils import round_up
from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import NO_LOGPROBS

from vllm_plugin.steps.drafting import build_draft_attention
from vllm_plugin.steps.graph_manager import ForwardFunction, ModelOutput, StepDescriptor
from vllm_plugin.steps.logprobs import LogprobsBuffer
from vllm_plugin.steps.multi_step import HostOutput
from vllm_plugin.steps.static_sampler import (
    SamplerFeatures,
    create_static_sampler,
    list_sampler_stages,
)

if TYPE_CHECKING:
    from vllm_plugin.steps.runner import StepRunner

# Triton recompiles a kernel for a pointer with a different alignment.
ALIGNMENT_BYTES = 64
type StageFunction = Callable[[StepContext], None]


class Phase(enum.IntEnum):
    """When a stage runs. The forward pass is between `EMBEDDING` and `LOGITS`.

    `DRAFT` runs a model, so the CPU records its kernels instead of one Python call. Of the step's
    outputs, it gets only the model's.
    """

    INPUTS = enum.auto()
    MODEL_STATE = enum.auto()
    ATTENTION_METADATA = enum.auto()
    EMBEDDING = enum.auto()
    LOGITS = enum.auto()
    SAMPLING = enum.auto()
    OUTPUTS = enum.auto()
    DRAFT = enum.auto()


class Stage(NamedTuple):
    """One part of a full-step graph.

    Attributes:
        phase: When the stage runs. Stages of one phase run in list order.
        run: Launches the stage's device work.
        host_output: A result of the stage that the host fetches after each replay.
    """

    phase: Phase
    run: StageFunction
    host_output: HostOutput | None = None


@dataclass
class StepOutputs:
    """The results of the current step, with one row for each request or padding row.

    Attributes:
        hidden_states: The model's output.
        aux_hidden_states: Those of inner layers, which the model also returns for EAGLE-3.
        logits: Set in the `LOGITS` phase.
        logits_maxima: Set with `logits` by an LM head that reduces them for the fused sampler.
        sampled_token_ids: Set in the `SAMPLING` phase.
    """

    hidden_states: Tensor
    aux_hidden_states: list[Tensor] | None = None
    logits: Tensor = field(init=False)
    logits_maxima: Tensor | None = None
    sampled_token_ids: Tensor = field(init=False)

    @classmethod
    def from_model_output(cls, output: ModelOutput) -> "StepOutputs":
        """Return the outputs at the end of the forward pass."""
        return cls(*output) if isinstance(output, tuple) else cls(output)


class BatchBuffers:
    """The per-request inputs of a full-step graph that vLLM's runner has no static buffer for.

    They share one allocation, so a new batch costs one copy.

    Attributes:
        tensors: Each array on the device, by name. The sampler stages' buffers are indexed by
            request index. The others are indexed by batch row; `StepContext` describes them.
        logprobs: Where a sampler with `SamplerFeatures.LOGPROBS` writes them.
        max_num_logprobs: The largest `logprobs` of the loaded batch, or `NO_LOGPROBS`.
    """

    def __init__(self, sampler: Sampler, max_num_reqs: int, device: torch.device) -> None:
        self._sampling_parameters = {
            name: (getattr(stage.state, name).np, neutral_value)
            for stage in list_sampler_stages(sampler)
            for name, neutral_value in stage.buffers.items()
        }
        num_logprobs = sampler.sampling_states.num_logprobs
        self._sampling_parameters["num_logprobs"] = num_logprobs, NO_LOGPROBS
        self.logprobs, self.max_num_logprobs = LogprobsBuffer(max_num_reqs, device), NO_LOGPROBS
        dtypes = {name: array.dtype for name, (array, _) in self._sampling_parameters.items()}
        dtypes |= dict.fromkeys(("req_indices", "sampler_indices", "logits_indices"), np.int64)
        dtypes |= dict.fromkeys(("num_sampled", "zeros"), np.int32)
        shape = len(dtypes), round_up(8 * max_num_reqs, ALIGNMENT_BYTES)
        self._host_bytes = np.zeros(shape, np.uint8)
        self._device_bytes = torch.zeros(shape, dtype=torch.uint8, device=device)
        self._arrays, self.tensors = {}, {}
        for index, (name, dtype) in enumerate(dtypes.items()):
            array = self._arrays[name] = self._host_bytes[index].view(dtype)[:max_num_reqs]
            torch_dtype = torch.from_numpy(array).dtype
            self.tensors[name] = self._device_bytes[index].view(torch_dtype)[:max_num_reqs]

    def load_batch(self, req_indices: np.ndarray) -> None:
        """Copy the values for the requests at `req_indices` to the device. Other rows are padding.

        A padding row updates no request. It samples greedily from the hidden state of row 0,
        because its own may be NaN, which vLLM's sampler does not expect.
        """
        arrays, num_reqs = self._arrays, len(req_indices)
        for name, (values, neutral_value) in self._sampling_parameters.items():
            arrays[name].fill(neutral_value)
            arrays[name][req_indices] = values[req_indices]
        self.max_num_logprobs = int(arrays["num_logprobs"].max())
        # A batch with padding always leaves an index unused.
        unused_index = np.bincount(req_indices, minlength=len(arrays["req_indices"])).argmin()
        for name, values, padding_value in (
            ("req_indices", req_indices, -1),
            ("sampler_indices", req_indices, unused_index),
            ("logits_indices", np.arange(num_reqs), 0),
            ("num_sampled", 1, 0),
        ):
            arrays[name][:num_reqs], arrays[name][num_reqs:] = values, padding_value
        # Looked up in its module, because vLLM replaces it there on the CPU.
        torch_utils.async_tensor_h2d(self._host_bytes, out=self._device_bytes)


def list_host_outputs(stages: Iterable[Stage], batch: BatchBuffers) -> list[HostOutput]:
    """Return what the host fetches after each step of the batch that `batch` has loaded."""
    outputs = [stage.host_output for stage in stages if stage.host_output]
    if batch.max_num_logprobs != NO_LOGPROBS:
        outputs.append(batch.logprobs.create_host_output(batch.max_num_logprobs))
    return outputs


class StepContext:
    """What the stages of one graph share. Construction fills the static buffers with padding.

    Attributes:
        num_reqs: The graph's batch size, padding included, and the length of the tensors below.
        query_length: The tokens of each request: 1, and its draft tokens.
        num_tokens: The graph's token count, and the length of `input_ids` and `positions`.
        draft_attention: The result of `build_draft_attention`.
        req_indices: Each row's index in vLLM's request state, or -1 for padding.
        sampler_indices: The same, but padding has the index of a greedy, unused entry.
        logits_indices: The row of the hidden states that each row samples from.
        num_sampled: 1 for a request and 0 for padding.
        zeros: Zeros of dtype int32.
        model_inputs: The keyword arguments of the forward pass. Tensors must be the static
            buffers that a fallback step passes.
        stages: The runner's stages, in the order in which they run.
        is_split: Whether a replay ends at the logits. The host then launches the later stages in
            every step, so they may depend on `runner.input_batch`.
        always_computes_logprobs: Whether the sampler has `SamplerFeatures.LOGPROBS`, and a replay
            runs none of the stages' Python, so that it cannot depend on the loaded batch.
        is_captured: Whether the step has a graph of its own.
        outputs: Exists from the end of the forward pass to the end of the step.
        split_outputs: What the replay of a split step leaves for the later stages.
    """

    outputs: StepOutputs
    split_outputs: StepOutputs

    def __init__(self, runner: "StepRunner", graph: StepDescriptor) -> None:
        size, inputs, batch = graph.num_reqs, runner.input_buffers, runner.batch_buffers
        self.runner, self.num_reqs, self.num_tokens = runner, size, graph.num_tokens
        self.query_length = graph.uniform_token_count
        self.draft_attention = build_draft_attention(runner, size)
        self.stages = sorted(runner.stages, key=lambda stage: stage.phase)
        self.is_split, self.is_captured = SamplerFeatures.SPLIT in graph.sampler_features, False
        self.always_computes_logprobs = SamplerFeatures.LOGPROBS in graph.sampler_features and not (
            self.is_split or inputs.input_ids.is_cpu
        )
        self.attn_metadata, self.slot_mappings = prepare_inputs_to_capture(
            num_reqs=size,
            num_tokens=self.num_tokens,
            model_state=runner.model_state,
            input_buffers=inputs,
            block_tables=runner.block_tables,
            attn_groups=runner.attn_groups,
            kv_cache_config=runner.kv_cache_config,
            full_cudagraph=True,
            max_query_len=self.query_length,
        )
        batch.load_batch(np.empty(0, np.intp))
        self.sampler = create_static_sampler(runner.sampler, graph.sampler_features, batch.tensors)
        self.req_indices = batch.tensors["req_indices"][:size]
        self.sampler_indices = batch.tensors["sampler_indices"][:size]
        self.logits_indices = batch.tensors["logits_indices"][:size]
        self.num_sampled = batch.tensors["num_sampled"][:size]
        self.zeros = batch.tensors["zeros"][:size]
        self.input_ids = inputs.input_ids[: self.num_tokens]
        self.positions = inputs.positions[: self.num_tokens]
        self.seq_lens = inputs.seq_lens[:size]
        self.query_start_loc = inputs.query_start_loc[: size + 1]
        self.model_inputs = {"input_ids": self.input_ids, "positions": self.positions}
        self.model_inputs |= {"inputs_embeds": None, "intermediate_tensors": None}


def prepare_full_step(
    runner: "StepRunner", graph: StepDescriptor, run_model: Callable[[], ModelOutput] | None
) -> ForwardFunction:
    """Return the function that runs `runner.stages` and the model, eagerly or in a capture.

    Args:
        runner: Owns the model, the buffers and the stages.
        graph: The batch size and sampler features.
        run_model: If given, it replaces the forward pass in the mode NONE, and returns the hidden
            states.
    """
    context = StepContext(runner, graph)
    if context.is_split:
        runner.split_steps[graph] = context
    stages = [s for s in context.stages if not context.is_split or s.phase < Phase.SAMPLING]
    input_stages = [stage.run for stage in stages if stage.phase < Phase.LOGITS]
    output_stages = [stage.run for stage in stages if Phase.LOGITS <= stage.phase < Phase.DRAFT]
    draft_stages = [stage.run for stage in stages if stage.phase == Phase.DRAFT]

    @runner.graphs.make_capturable
    def run_input_stages() -> None:
        for run_stage in input_stages:
            run_stage(context)

    @runner.graphs.make_capturable
    def run_output_stages(output: ModelOutput) -> None:
        context.outputs = StepOutputs.from_model_output(output)
        for run_stage in output_stages:
            run_stage(context)
        if context.is_split:
            outputs = context.split_outputs = context.outputs
            if context.is_captured:  # No other graph is replayed before the later stages.
                outputs.hidden_states = runner.graphs.weak_ref_tensor(outputs.hidden_states)
                outputs.logits = runner.graphs.weak_ref_tensor(outputs.logits)
        del context.outputs  # Lets other graphs reuse the memory of the logits.

    def run_draft_stages(output: ModelOutput) -> None:
        context.outputs = StepOutputs.from_model_output(output)
        for run_stage in draft_stages:
            run_stage(context)
        del context.outputs

    def run_step(mode: CUDAGraphMode) -> None:
        context.is_captured = mode != CUDAGraphMode.NONE
        with set_forward_context(
            context.attn_metadata,
            runner.vllm_config,
            num_tokens=context.num_tokens,
            cudagraph_runtime_mode=mode,
            slot_mapping=context.slot_mappings,
            is_padding=runner.input_buffers.is_padding[: context.num_tokens],
        ):
            run_input_stages()
            if mode == CUDAGraphMode.NONE and run_model:
                output = run_model()
            else:
                output = runner.model(**context.model_inputs)
            run_output_stages(output)
            if draft_stages:
                runner.wrap_draft_forward(run_draft_stages)(output)

    return run_step
