"""Run the fusion rules and the clean-up passes on the graph of one compile range."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Graph, GraphModule
from vllm.compilation.partition_rules import should_split

from vllm_plugin.fusion.cse import eliminate_common_subexpressions
from vllm_plugin.fusion.patterns import Bindings, find_candidate_roots, match_pattern
from vllm_plugin.fusion.rewrite import DeclineError, Match, Rule, Target, require
from vllm_plugin.fusion.rules.rotary import KV_WRITE_OP
from vllm_plugin.fusion.views import shorten_view_chains
from vllm_plugin.fx.nodes import get_graph_writes, is_inplace_reshape
from vllm_plugin.ops import LATENT_KV_WRITE_OP
from vllm_plugin.ranges import TokenRange
from vllm_plugin.report import NO_KERNEL_REASON, NO_MATCH_REASON


class FusionResult(NamedTuple):
    """The result of fusing one graph.

    Attributes:
        matches: The rewrite count of each rule.
        declined: The first reason of each rule that declined a match or had none.
    """

    matches: dict[str, int]
    declined: dict[str, str]


class FusionPassManager:
    """Apply fusion rules in order, and record each one's match count and reason for declining.

    Attributes:
        target: The deployment to fuse for.
        disabled: For each rule name, the reason why that rule must not run.
        rules: The rules, in the order in which they run.
    """

    def __init__(self, target: Target, disabled: Mapping[str, str], rules: Sequence[Rule]) -> None:
        self.target = target
        self.disabled = dict(disabled)
        self.rules = rules

    def __call__(self, module: GraphModule, compile_range: TokenRange) -> FusionResult:
        """Fuse `module` in place. Its nodes must have the values that `compiler.trace` attaches."""
        graph = module.graph
        if any(map(is_inplace_reshape, graph.nodes)):
            names = [rule.name for rule in self.rules]
            mutation = "mutation: the graph changes a tensor's shape in place"
            return FusionResult(dict.fromkeys(names, 0), dict.fromkeys(names, mutation))
        written = get_graph_writes(graph)
        result = FusionResult({}, {})
        for rule in self.rules:
            skipped = self._get_skip_reason(rule, compile_range)
            count, reason = (0, skipped) if skipped else self._run_rule(rule, graph, written)
            result.matches[rule.name] = count
            if reason or not count:
                result.declined[rule.name] = reason or NO_MATCH_REASON
        shorten_view_chains(graph)
        eliminate_common_subexpressions(graph)
        graph.lint()
        module.recompile()
        return result

    def restrict(self, get_rejection: Callable[..., str | None]) -> "FusionPassManager":
        """Return passes that decline each call for which `Target.get_rejection` gives a reason."""
        target = replace(self.target, get_rejection=get_rejection)
        return FusionPassManager(target, self.disabled, self.rules)

    def _get_skip_reason(self, rule: Rule, compile_range: TokenRange) -> str | None:
        """Return why `rule` cannot run in `compile_range` on any graph, or None if it can."""
        if rule.name in self.disabled:
            return self.disabled[rule.name]
        if (kernel := self.target.kernels.kernels.get(rule.op)) is None:
            return NO_KERNEL_REASON
        if kernel.disabled_reason:
            return kernel.disabled_reason
        if compile_range.end > kernel.max_tokens:
            return f"this device uses it up to a token count of {kernel.max_tokens}"
        if compile_range.start <= kernel.min_tokens_exclusive:
            return f"this device uses it above a token count of {kernel.min_tokens_exclusive}"
        return None

    def _run_rule(self, rule: Rule, graph: Graph, written: set[object]) -> tuple[int, str | None]:
        """Apply the first safe match at each node.

        Returns:
            The rewrite count, and the first reason from a node at which every match was declined.
        """
        # The KV write is a splitting op only because vLLM cannot fuse it.
        fusible_ops = KV_WRITE_OP, LATENT_KV_WRITE_OP, rule.op.wrapped_op
        splitting_ops = [op for op in self.target.splitting_ops if op not in fusible_ops]
        count, first_reason = 0, None
        for root in (
            node for node in find_candidate_roots(rule.pattern, graph) if not node._erased
        ):
            reason = None
            for bindings in match_pattern(rule.pattern, root, Bindings()):
                crosses_split = any(should_split(node, splitting_ops) for node in bindings.nodes)
                try:
                    require(not crosses_split, "the match contains one of splitting_ops")
                    Match(root, bindings, self.target, written).apply_rule(rule)
                    count, reason = count + 1, None
                    break
                except DeclineError as error:
                    reason = reason or str(error)
            first_reason = first_reason or reason
        return count, first_reason
