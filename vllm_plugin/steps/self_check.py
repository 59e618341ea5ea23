"""The start-up check of full-step graphs against fallback steps, on a scratch batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import ModelRunnerOutput

from vllm_plugin.log import logger
from vllm_plugin.patches import instance_overrides
from vllm_plugin.ranks import gather_tp_ranks, start_failure_timer
from vllm_plugin.steps.graph_manager import StepDescriptor
from vllm_plugin.steps.multi_step import MultiStepOutput
from vllm_plugin.steps.scratch_batch import ScratchBatch, choose_prompt_lengths
from vllm_plugin.steps.static_sampler import SamplerFeatures

if TYPE_CHECKING:
    from vllm_plugin.steps.runner import StepRunner

# Both paths run the same kernels, so they differ only through atomics and padding rows.
KV_RTOL = 1 / 16
# Quantisation and MoE routing turn one rounding error into a discrete step.
DISCRETE_KV_RTOL = 1 / 4
# The width of a near tie, relative to the largest logit, as a fraction of the KV tolerance.
TIE_FRACTION = 1 / 4
# A near tie at the edge of top-k or top-p does not recur with another seed. A defect does.
SEEDS = (0, 1)
MAX_REQUESTS = 32  # Each has KV blocks of its own, which are copied to the host.


class CheckCase(NamedTuple):
    """A full-step graph, and the prompt lengths of the scratch batch that replays it."""

    graph: StepDescriptor
    prompt_lengths: list[int]

    def __str__(self) -> str:
        size, sampler = self.graph.num_reqs, self.graph.sampler_features.name
        return f"graph size {size}, sampler {sampler}, batch size {len(self.prompt_lengths)}"


@dataclass
class _BatchResult:
    """The result of one run of a scratch batch. Each sequence is indexed by row."""

    tokens: list[list[int]]
    counters: dict[str, list[int]] = field(default_factory=dict)
    kv_blocks: dict[str, Sequence[Tensor]] = field(default_factory=dict)


class _RankFailedError(Exception):
    """Raised on every rank, with the same message, once any rank has reported an error."""


def plan_cases(runner: "StepRunner") -> list[CheckCase]:
    """Return for each sampler a padded batch and, except for split steps, one of one request.

    The last compile range can have other kernels, such as vLLM's attention in place of the
    plugin's, so the first sampler also gets a padded batch there.
    """
    manager = runner.cudagraph_manager
    cases: list[CheckCase] = []
    # The CPU pads a batch by a few requests only, so its smallest graph may need a larger one.
    max_count = min(runner.max_num_reqs, max(MAX_REQUESTS, manager.get_full_step_sizes()[0]))
    for features in manager.sampler_variants:
        available = {
            count: CheckCase(graph, lengths)
            for count in range(1, max_count + 1)
            if (graph := manager.find_full_step(count, features))
            and (lengths := choose_prompt_lengths(runner, count))
        }
        padded = [count for count, case in available.items() if 1 < count < case.graph.num_reqs]
        counts = set(padded[:1] or [min(2, max_count)])
        if SamplerFeatures.SPLIT not in features:
            counts.add(1)
        if features == manager.sampler_variants[0] and padded:
            token_endpoints = runner.compilation_config.compile_ranges_endpoints or []
            endpoints = [end // manager.decode_query_len for end in token_endpoints]
            last_endpoint = max((end for end in endpoints if end < padded[-1]), default=0)
            counts.add(next(count for count in padded if count > last_endpoint))
        cases += [available[count] for count in sorted(counts) if count in available]
    return cases


@torch.inference_mode()
def check_full_steps(runner: "StepRunner") -> str | None:
    """Return how a full-step graph differs from fallback steps or fails, or None if none does.

    Call it on every rank, with no request in the runner. Every rank returns the same value.
    """
    case = None
    try:
        try:
            for case in plan_cases(runner):
                runner.check_case(runner, case)
            exchange_status()
        except _RankFailedError:
            raise
        except Exception as error:
            logger.debug("The self-check of full-step graphs raised:", exc_info=error)
            message = f"{case}: {type(error).__name__}: {error}"
            start_failure_timer(
                f"Full-step graphs failed their self-check on this rank ({message}). Start with "
                """--additional-config '{"splice": {"whole_steps": false}}'."""
            )
            exchange_status(error=message)
    except _RankFailedError as failure:
        return str(failure)
    return None


def exchange_status(flag: bool = False, error: str | None = None) -> bool:
    """Return whether any rank set `flag`, or raise `_RankFailedError` if any has an `error`.

    It is the check's only host collective, so a rank with an error pairs with whichever call the
    other ranks reach next.
    """
    flags, errors = zip(*gather_tp_ranks((flag, error)), strict=True)
    if first_error := next(filter(None, errors), None):
        raise _RankFailedError(first_error)
    return any(flags)


def get_kv_tolerance(runner: "StepRunner") -> float:
    """Return the relative error that a request's KV blocks may have."""
    config = runner.vllm_config
    is_quantized = config.quant_config is not None or config.cache_config.cache_dtype != "auto"
    return DISCRETE_KV_RTOL if is_quantized or config.model_config.is_moe else KV_RTOL


def run_checked_steps(
    batch: ScratchBatch, first_step: int, num_steps: int, use_graph: bool
) -> ModelRunnerOutput:
    """Run steps of `batch` with the other ranks, and raise ValueError if they take another path."""
    if not use_graph:  # Otherwise the runner does this before each replay.
        exchange_status()
    output = batch.run_steps(first_step, num_steps)
    if isinstance(output, MultiStepOutput) != use_graph:
        raise ValueError(f"the runner returned {type(output).__name__} with {use_graph=}")
    return output


def check_case(runner: "StepRunner", case: CheckCase) -> None:
    """Raise ValueError if the graph of `case` differs from fallback steps."""
    rtol = get_kv_tolerance(runner)
    for seed in SEEDS:
        batch = ScratchBatch(runner, case.prompt_lengths, case.graph.sampler_features, seed)
        actual, expected = _run_batch(runner, batch, True), _run_batch(runner, batch, False)
        rows = list(range(len(case.prompt_lengths)))
        if exchange_status(actual.tokens != expected.tokens):
            with _break_ties(runner, actual.tokens, rtol * TIE_FRACTION) as overflowed_rows:
                expected = _run_batch(runner, batch, False)
            rows = [row for row in rows if row not in overflowed_rows]
        for name, values in expected.counters.items():
            assert_equal(name, actual.counters[name], values)
        tokens = [[result.tokens[row] for row in rows] for result in (actual, expected)]
        if not exchange_status(tokens[0] != tokens[1]):
            break
    assert_equal("tokens", *tokens)
    for layer, blocks in expected.kv_blocks.items():
        for row in rows:
            assert_kv_close(actual.kv_blocks[layer][row], blocks[row], rtol, f"{layer}, row {row}")


def _run_batch(runner: "StepRunner", batch: ScratchBatch, use_graph: bool) -> _BatchResult:
    """Run the batch's steps, as full steps if `use_graph` and otherwise as fallback steps."""
    with runner.enter_self_check(use_graph, barrier=exchange_status), batch.add_to_runner():
        result, first_step = _BatchResult([[] for _ in batch.request_ids]), 0
        for num_steps in batch.step_counts:
            output = run_checked_steps(batch, first_step, num_steps, use_graph)
            first_step += num_steps
            for tokens, new_tokens in zip(result.tokens, output.sampled_token_ids, strict=True):
                tokens += new_tokens
            if output.logprobs is not None:
                reported = output.logprobs.slice_request(0, num_steps).logprob_token_ids[:, 0]
                assert_equal("logprob_token_ids", reported.tolist(), output.sampled_token_ids[0])
            for name in ("positions", "seq_lens"):
                values = getattr(runner.input_buffers, name)[: len(result.tokens)].cpu()
                # A graph leaves the inputs of the next step, and a fallback step its own.
                result.counters[f"{name} of step {first_step}"] = (values - int(use_graph)).tolist()
        for name in ("num_computed_tokens", "total_len"):
            result.counters[name] = batch.read_request_state(name).tolist()
        assert_equal("all_token_ids", batch.read_output_token_ids(), result.tokens)
        last_sampled = batch.read_request_state("last_sampled_tokens").tolist()
        assert_equal("last_sampled_tokens", last_sampled, [row[-1:] for row in result.tokens])
        result.kv_blocks = batch.read_kv_blocks()
    return result


@contextmanager
def _break_ties(runner: "StepRunner", tokens: list[list[int]], rtol: float) -> Iterator[set[int]]:
    """Make fallback steps resolve near ties in favour of `tokens`, which is indexed by row.

    Each token's logit rises by `rtol` times the largest magnitude in its row. Yields the set that
    collects the rows with NaN or infinite logits, for which no token is the correct one.
    """
    tokens_by_step = zip(*tokens, strict=True)
    overflowed_rows: set[int] = set()

    def bias_logits(logits: Tensor) -> Tensor:
        biased = logits.cpu().float()
        for row, (scores, token) in enumerate(zip(biased, next(tokens_by_step), strict=True)):
            if scores.max().isfinite():
                scores[token] += rtol * scores.nan_to_num(neginf=0).abs().max()
            else:
                overflowed_rows.add(row)
        return logits.copy_(biased.to(logits.dtype))

    with instance_overrides.transform_logits(runner, bias_logits):
        yield overflowed_rows


def assert_equal(name: str, actual: object, expected: object) -> None:
    """Raise ValueError, with `name` and both values, if they differ."""
    if actual != expected:
        raise ValueError(f"{name}: expected {expected}, got {actual}")


def assert_kv_close(actual: Tensor, expected: Tensor, rtol: float, name: str) -> None:
    """Raise ValueError if the relative L1 error exceeds `rtol` where `expected` is finite."""
    if np.array_equal(actual.view(torch.uint8).numpy(), expected.view(torch.uint8).numpy()):
        return
    # Subnormal values, as dummy weights give, have no relative precision.
    atol = torch.finfo(expected.dtype).tiny if expected.is_floating_point() else 0
    actual, expected = actual.double(), expected.double()
    is_finite = expected.isfinite()
    error = ((actual - expected).abs() - atol).clamp(min=0)[is_finite].sum()
    norm = expected.abs()[is_finite].sum()
    if not error <= rtol * norm:  # Written so that NaN fails.
        raise ValueError(f"KV cache of {name}: relative error {error / norm:.3g} exceeds {rtol}")
