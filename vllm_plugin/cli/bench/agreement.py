"""Compare the plugin's greedy tokens with a baseline's, allowing for rounding error."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from vllm_plugin.cli.output import format_table

# How many top logprobs a baseline returns at each position: vLLM's default `max_logprobs`.
NUM_LOGPROBS = 20
# In log-probability: 2 ULPs (units in the last place) of a bfloat16 logit between 16 and 32.
MIN_TOLERANCE = 0.25
TOLERANCE_ULPS = 2
# The ULPs of bfloat16 logits from 1024 down to 32.
_COARSE_ULPS = 4.0, 2.0, 1.0, 0.5, 0.25
# The absolute error of a float32 log-softmax over such logits.
_LOGPROB_ATOL = 1e-3

type Logprobs = Sequence[dict[int, float]]


@dataclass
class Completion:
    """One variant's greedy `tokens` after `prompt`.

    Attributes:
        logprobs: Set for a baseline whose tokens differ from the plugin's. For each position of the
            plugin's completion, the logprobs of its token and of the top `NUM_LOGPROBS`, by ID.
    """

    prompt: list[int]
    tokens: list[int]
    logprobs: Logprobs = ()


@dataclass
class Disagreement:
    """One position at which the plugin's completion differs from a baseline's.

    Attributes:
        position: The index into the completion.
        previous_tokens: The plugin's tokens before `position`.
        token: The plugin's token.
        logprob: The baseline's logprob of `token`, after `previous_tokens`.
        baseline_token: The baseline's most likely token other than `token`, in the same context.
        is_near_tie: Whether `baseline_logprob - logprob` is within `tolerance`.
    """

    prompt_index: int
    prompt: list[int]
    position: int
    previous_tokens: list[int]
    token: int
    logprob: float
    baseline_token: int
    baseline_logprob: float
    tolerance: float
    is_near_tie: bool


def infer_logit_ulp(logprobs: Collection[float]) -> float:
    """Return the ULP of the logits behind one position's `logprobs`, or 0 if it is below 0.25.

    vLLM does not return the logits, but log-softmax keeps their differences, and each of those is
    a multiple of the ULP. GPT-2's logits are near -100, where bfloat16's ULP is 0.5.
    """
    best = max(logprobs)
    gaps = [best - logprob for logprob in logprobs if _LOGPROB_ATOL < best - logprob < math.inf]
    for ulp in _COARSE_ULPS:
        if gaps and all(abs(math.remainder(gap, ulp)) < _LOGPROB_ATOL for gap in gaps):
            return ulp
    return 0.0


def _score_positions(index: int, plugin: Completion, other: Completion) -> Iterator[Disagreement]:
    """Yield every position from the first at which the two completions differ."""
    for position, token in enumerate(plugin.tokens):
        if plugin.tokens[: position + 1] == other.tokens[: position + 1]:
            continue
        logprobs = other.logprobs[position]
        best_token = max(logprobs.keys() - {token}, key=logprobs.__getitem__)
        ulp = infer_logit_ulp(sorted(logprobs.values())[-NUM_LOGPROBS:])
        tolerance = max(MIN_TOLERANCE, TOLERANCE_ULPS * ulp)
        yield Disagreement(
            prompt_index=index,
            prompt=plugin.prompt,
            position=position,
            previous_tokens=plugin.tokens[:position],
            token=token,
            logprob=logprobs[token],
            baseline_token=best_token,
            baseline_logprob=logprobs[best_token],
            tolerance=tolerance,
            is_near_tie=logprobs[best_token] - logprobs[token] <= tolerance + _LOGPROB_ATOL,
        )


def find_disagreements(plugin: list[Completion], baseline: list[Completion]) -> list[Disagreement]:
    """Return one position for each prompt whose two completions differ.

    That is the first position beyond the tolerance, or else the one that is closest to it.
    """
    disagreements = []
    for index, pair in enumerate(zip(plugin, baseline, strict=True)):
        if positions := list(_score_positions(index, *pair)):
            worst = max(positions, key=lambda p: (p.baseline_logprob - p.logprob) / p.tolerance)
            disagreements.append(next((p for p in positions if not p.is_near_tie), worst))
    return disagreements


def count_outcomes(num_prompts: int, disagreements: list[Disagreement]) -> dict[str, int]:
    """Return how many completions are the `same`, have only `near_ties`, or are `different`."""
    total, near_ties = len(disagreements), sum(each.is_near_tie for each in disagreements)
    return {"same": num_prompts - total, "near_ties": near_ties, "different": total - near_ties}


def format_comparison(baseline: str, counts: dict[str, int], rows: list[Disagreement]) -> str:
    """Return the counts, a table of `rows`, and the input of each row beyond its tolerance."""
    summary = "{same} identical, {near_ties} diverge at a near tie, {different} different."
    lines = [f"Greedy completions against {baseline}: {summary.format_map(counts)}"]
    header = ["Prompt", "Position", "Plugin's token", "Logprob"]
    header += ["Baseline's token", "Logprob", "Tolerance", "Result"]
    cells = []
    for row in rows:
        plugin = row.prompt_index, row.position, row.token, f"{row.logprob:.3f}"
        best = row.baseline_token, f"{row.baseline_logprob:.3f}", f"{row.tolerance:g}"
        cells.append((*plugin, *best, "near tie" if row.is_near_tie else "DIFFERENT"))
    lines += ["Both logprobs are the baseline's.", "", format_table(header, cells)] if rows else []
    for row in (row for row in rows if not row.is_near_tie):
        lines.append(f"\nPrompt {row.prompt_index}: {row.prompt}")
        lines.append(f"The plugin's tokens before position {row.position}: {row.previous_tokens}")
    return "\n".join(lines)
