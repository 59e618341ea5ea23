"""The start-up comparison of a speculative full step with vLLM's own speculative steps.

A near tie in the target or in the draft changes all that follows it in its request. So a request is
compared only under a seed with which both paths give it the same tokens and drafts.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from vllm_plugin.steps import self_check
from vllm_plugin.steps.scratch_batch import ScratchBatch

if TYPE_CHECKING:
    from vllm_plugin.steps.runner import StepRunner

# A near tie does not recur in the same row with another seed. A defect does.
SEEDS = range(4)
COUNTERS = "num_computed_tokens", "total_len", "last_sampled_tokens"


class _BatchResult(NamedTuple):
    """The result of one run of a scratch batch. Each sequence is indexed by row.

    Attributes:
        steps: For each step, the sampled tokens and the next drafts.
    """

    steps: list[tuple[tuple[list[int], list[int]], ...]]
    counters: dict[str, list[object]]
    kv_blocks: dict[str, Sequence[Tensor]]


def check_case(runner: "StepRunner", case: self_check.CheckCase) -> None:
    """Raise ValueError if the graph of `case` differs from fallback steps."""
    rtol = self_check.get_kv_tolerance(runner)
    unchecked_rows = set(range(len(case.prompt_lengths)))
    for seed in SEEDS:
        batch = ScratchBatch(runner, case.prompt_lengths, case.graph.sampler_features, seed)
        _make_first_drafts_correct(runner, batch)
        actual, expected = _run_batch(runner, batch, True), _run_batch(runner, batch, False)
        rows = {row for row in unchecked_rows if actual.steps[row] == expected.steps[row]}
        for row in sorted(rows):
            for name, values in expected.counters.items():
                self_check.assert_equal(name, actual.counters[name][row], values[row])
            for layer, blocks in expected.kv_blocks.items():
                name = f"{layer}, row {row}"
                self_check.assert_kv_close(actual.kv_blocks[layer][row], blocks[row], rtol, name)
        unchecked_rows -= rows
        if not self_check.exchange_status(bool(unchecked_rows)):
            return
    for row in unchecked_rows:
        name = f"tokens and drafts of row {row}"
        self_check.assert_equal(name, actual.steps[row], expected.steps[row])


def _make_first_drafts_correct(runner: "StepRunner", batch: ScratchBatch) -> None:
    """Give each request the token that it samples as its first draft, so that some are accepted."""
    with runner.enter_self_check(False, self_check.exchange_status), batch.add_to_runner():
        output = self_check.run_checked_steps(batch, first_step=0, num_steps=1, use_graph=False)
    for drafts, token_ids in zip(batch.draft_token_ids, output.sampled_token_ids, strict=True):
        drafts[0] = token_ids[0]


def _run_batch(runner: "StepRunner", batch: ScratchBatch, use_graph: bool) -> _BatchResult:
    """Run the batch's steps, as full steps if `use_graph` and otherwise as fallback steps."""
    steps = []
    with runner.enter_self_check(use_graph, self_check.exchange_status), batch.add_to_runner():
        for step in range(len(batch.step_counts)):
            if draft_inputs := getattr(runner.speculator, "input_buffers", None):
                # For a rejected token, EAGLE and MTP cache whatever these still hold.
                draft_inputs.input_ids.zero_()
                draft_inputs.positions.zero_()
            output = self_check.run_checked_steps(batch, step, 1, use_graph)
            drafts = batch.read_request_state("draft_tokens").tolist()
            steps.append(zip(output.sampled_token_ids, drafts, strict=True))
        counters = {name: batch.read_request_state(name).tolist() for name in COUNTERS}
        counters["all_token_ids"] = batch.read_output_token_ids()
        return _BatchResult(list(zip(*steps, strict=True)), counters, batch.read_kv_blocks())
