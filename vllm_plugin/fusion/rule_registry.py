"""Load the external rules that other packages register through entry points."""

import functools
from collections import Counter

from vllm.plugins import load_plugins_by_group

from vllm_plugin.fusion.rewrite import Rule
from vllm_plugin.fusion.rules import RULES

GROUP = "vllm_splice.rules"


@functools.cache
def load_rules() -> tuple[Rule, ...]:
    """Return the external rules, sorted by entry point name, followed by the built-in rules.

    Raises:
        TypeError: If an entry point is not a Rule.
        ValueError: If two rules have the same name.
    """
    external = dict(sorted(load_plugins_by_group(GROUP).items()))
    for name, rule in external.items():
        if not isinstance(rule, Rule):
            raise TypeError(f"Entry point {name!r} in {GROUP} must be a Rule, got {rule!r}.")
    rules = *external.values(), *RULES
    if duplicates := [name for name, n in Counter(rule.name for rule in rules).items() if n > 1]:
        raise ValueError(f"An entry point in {GROUP} duplicates the rule name {duplicates[0]!r}.")
    return rules
