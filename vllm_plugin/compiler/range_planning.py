"""Choose a model's compile ranges, from the settings and the token limits of its kernels."""

import json
from functools import cache
from typing import NamedTuple

from vllm.config import VllmConfig

from vllm_plugin.compiler.cache.encoding import Encoder, decode_value
from vllm_plugin.compiler.cache.index import RangeIndex
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.trace import Trace
from vllm_plugin.compiler.tuning.calls import CompetingCalls, find_competing_calls
from vllm_plugin.fusion.pass_manager import FusionPassManager, FusionResult
from vllm_plugin.log import logger
from vllm_plugin.ranges import RangePlan, TokenRange
from vllm_plugin.ranks import gather_stage_ranks


class ProbeResult(NamedTuple):
    """The result of trying each rule whose kernel serves only some token counts.

    Attributes:
        endpoints: The range endpoints that the matching rules need. Those of a kernel with a
            competitor are left to the kernel selection.
        unmatched_rules: Why each other rule was declined.
    """

    endpoints: list[int]
    unmatched_rules: dict[str, str]
    competing: CompetingCalls


def probe_size_limited_rules(
    session: CompileSession, trace: Trace, index: RangeIndex
) -> ProbeResult:
    """Try each size-limited rule at its smallest token count. The result is cached in `index`."""
    if index.probe_result is None:
        with session.report.time_phase("fuse"):
            index.probe_result = _run_probe(session.passes, trace)
    endpoints, unmatched_rules, competing = index.probe_result
    return ProbeResult(
        endpoints, unmatched_rules, CompetingCalls(*decode_value(json.loads(competing)))
    )


def _run_probe(passes: FusionPassManager, trace: Trace) -> tuple[list[int], dict[str, str], str]:
    """Return the fields of a ProbeResult as JSON data."""
    kernels = passes.target.kernels
    endpoints: set[int] = set()
    unmatched_rules, graphs = {}, []

    @cache
    def fuse_graph(size: int) -> FusionResult:
        module = trace.copy_module()
        graphs.append(module.graph)
        return passes(module, TokenRange(size, size))

    for rule in passes.rules:
        kernel = kernels.kernels.get(rule.op)
        if kernel is None or not kernel.boundaries:
            continue
        result = fuse_graph(kernel.min_tokens_exclusive + 1)
        if not result.matches[rule.name]:
            unmatched_rules[rule.name] = result.declined[rule.name]
        elif kernel.competitor is None:
            endpoints |= kernel.boundaries
        elif kernel.competitor.runs_fused_ops:  # Their calls appear above the kernel's limit.
            fuse_graph(max(kernel.range_endpoints) + 1)
    competing = tuple(find_competing_calls(graphs, kernels))
    return sorted(endpoints), unmatched_rules, json.dumps(Encoder()(competing))


class RangePlanner:
    """Plans the ranges of one model.

    Construct it with the model: planning adds endpoints to the settings, which a draft model
    shares with its target, and neither may inherit the other's.

    Attributes:
        max_tokens: The largest token count that can occur.
    """

    def __init__(self, config: VllmConfig) -> None:
        self._compilation = config.compilation_config
        self._configured_endpoints = list(self._compilation.compile_ranges_endpoints)
        self.max_tokens = self._batch_limit = max(self._configured_endpoints)
        speculation, max_num_seqs = config.speculative_config, config.scheduler_config.max_num_seqs
        if speculation is None:
            self.max_tokens = min(self.max_tokens, max_num_seqs * config.model_config.max_model_len)
        elif config.model_config is speculation.draft_model_config:
            # The scheduler reserves a draft's extra tokens, but a dummy batch gets them after it
            # has been padded to a capture size. The last range grows to include them.
            self.max_tokens += max_num_seqs * speculation.max_num_new_slots_for_drafting
            self._configured_endpoints.remove(self._batch_limit)

    def plan_ranges(self, trace: Trace, kernel_endpoints: list[int]) -> tuple[RangePlan, bool]:
        """Return the plan, and whether the `kernel_endpoints` of any rank are reachable.

        All ranks of the pipeline stage must call this together.
        """
        compilation, max_tokens = self._compilation, self.max_tokens
        # Warmup runs each range, so a range that one rank lacked would block the others.
        by_rank = gather_stage_ranks(kernel_endpoints)
        added = [end for endpoints in by_rank for end in endpoints if end < max_tokens]
        # vLLM runs one size of each range in its settings before it captures the other sizes.
        known = compilation.compile_ranges_endpoints
        schedulable = (end for end in added if end < self._batch_limit)
        compilation.compile_ranges_endpoints = sorted({*known, *schedulable})
        if too_large := [size for size in compilation.compile_sizes if size > max_tokens]:
            message = "compile_sizes %s cannot occur: max_num_seqs * max_model_len is %d."
            logger.warning(message, too_large, max_tokens)
        if trace.shapes.token_source is None:
            return RangePlan(max_tokens, ()), bool(added)
        endpoints = self._configured_endpoints + added
        return RangePlan(max_tokens, endpoints, compilation.compile_sizes), bool(added)
