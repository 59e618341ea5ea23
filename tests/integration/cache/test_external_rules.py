"""Code built by an external rule is reused only while the state reachable from it is equal."""

import functools
import os
import sys
from types import ModuleType

import pytest

from tests.support import tiny_models
from tests.support.marks import cpu_only
from vllm_plugin.compiler import session
from vllm_plugin.fusion.rules import RULES

pytestmark = cpu_only

# The rule's module has no file, so two versions differ only in their objects.
HEADER = """
import collections, dataclasses, enum, functools, os
from vllm_plugin.fusion.patterns import Call, OneOf, Pattern, Var
from vllm_plugin.fusion.rewrite import Rule, require
from vllm_plugin.ops import fused

def fuse(m, enabled):
    require(enabled, "the rule is disabled")
    return {m.root: m.fuse(fused.ACTIVATE, m.rows(m["x"]), "silu")[0]}

pattern = Call("mul", Var("x"), Call("sigmoid", Var("x")))
rewrite = functools.partial(fuse, enabled=True)
"""
# Each makes the rule match only if ENABLED.
COMPARABLE = {
    "partial": "rewrite = functools.partial(fuse, enabled=ENABLED)",
    "code in a partial": "rewrite = functools.partial(eval(f'lambda m: fuse(m, {ENABLED})'))",
    "global": "def rewrite(m): return fuse(m, ENABLED)",
    "default": "def rewrite(m, enabled=ENABLED): return fuse(m, enabled)",
    "closure": "rewrite = (lambda enabled: lambda m: fuse(m, enabled))(ENABLED)",
    "callable object": "class Rewrite:\n def __call__(self, m): return fuse(m, self.enabled)\n"
    "rewrite = Rewrite()\nrewrite.enabled = ENABLED",
    "bound method": "@dataclasses.dataclass(frozen=True, slots=True)\nclass Rewriter:\n"
    " enabled: bool\n def run(self, m): return fuse(m, self.enabled)\n"
    "rewrite = Rewriter(ENABLED).run",
    "class attribute": "class Options: enabled = ENABLED\n"
    "def rewrite(m): return fuse(m, Options.enabled)",
    "named tuple": "options = collections.namedtuple('Options', 'enabled')(ENABLED)\n"
    "def rewrite(m): return fuse(m, options.enabled)",
    "enum": "class Mode(enum.Enum): ENABLED = ENABLED\n"
    "def rewrite(m): return fuse(m, Mode.ENABLED.value)",
    "another package": "other = type(os)('other')\nother.table = {'enabled': ENABLED}\n"
    "def rewrite(m): return fuse(m, other.table['enabled'])",
    "pattern": "pattern = pattern if ENABLED else Call('cos', Var('x'))",
    "deep pattern": "unused = Var('y')\nfor _ in range(20): unused = Call('sin', unused)\n"
    "pattern = OneOf(unused, pattern) if ENABLED else unused",
    "condition in a pattern": "class If(Pattern):\n"
    " def __init__(self, inner, condition): self.inner, self.condition = inner, condition\n"
    " def match(self, value, bindings):\n"
    "  if self.condition(): yield from self.inner.match(value, bindings)\n"
    "pattern = If(pattern, functools.partial(bool, ENABLED))",
}
# Keyed by the name that the miss reason must contain.
NOT_COMPARABLE = {
    "os.getenv": "def rewrite(m): return fuse(m, os.getenv('RULE_ENABLED') == 'True')",
    "imports": "def rewrite(m):\n import os\n return fuse(m, os.environ['RULE_ENABLED'] == 'True')",
    "is_enabled": "@functools.cache\ndef is_enabled(): return ENABLED\n"
    "def rewrite(m): return fuse(m, is_enabled())",
}


@pytest.fixture
def start_with_rule(configure, tmp_path, monkeypatch):
    """Return a function that compiles a model with the external rule in `source`."""
    config = configure(dtype="float32")

    def start_model(source, enabled):
        module = ModuleType("external_rule")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setitem(os.environ, "RULE_ENABLED", str(enabled))
        module.ENABLED = enabled
        exec(
            f"{HEADER}{source}\nRULE = Rule('swish', fused.ACTIVATE, pattern, rewrite)",
            vars(module),
        )
        monkeypatch.setattr(session, "load_rules", functools.partial(tuple, [module.RULE, *RULES]))
        return tiny_models.compile_and_run(
            tiny_models.create_model_class(lambda _, x: x * x.sigmoid()), config, tmp_path
        )

    return start_model


def get_match_count(report):
    """Return the external rule's match count in the first compile range."""
    return report.ranges[0]["matches"]["swish"]


@pytest.mark.parametrize("variant", COMPARABLE)
def test_a_rule_runs_again_only_after_a_change(start_with_rule, variant):
    first, changed, restored = (
        start_with_rule(COMPARABLE[variant], enabled) for enabled in (True, False, True)
    )
    assert list(map(get_match_count, (first, changed, restored))) == [1, 0, 1]
    assert (changed.traces, restored.cache["misses"], "fuse" in restored.seconds) == (0, [], False)


@pytest.mark.parametrize("cause", NOT_COMPARABLE)
def test_a_rule_with_unknown_state_runs_at_every_start(start_with_rule, cause):
    first, changed, restored = (
        start_with_rule(NOT_COMPARABLE[cause], enabled) for enabled in (True, False, True)
    )
    assert list(map(get_match_count, (first, changed, restored))) == [1, 0, 1]
    assert (restored.traces, restored.compiles) == (0, 0)
    (reason,) = restored.cache["misses"]
    assert "swish" in reason and cause in reason
