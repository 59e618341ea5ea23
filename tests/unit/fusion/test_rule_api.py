"""The public rule API, and the order of the built-in rules."""

import re

import torch

from tests.support import REPOSITORY_ROOT
from tests.support.dense_operands import DYNAMIC_DIMS, WIDTH, create_operands, rms_norm
from tests.support.graphs import SMALL, get_cpu_kernels, trace_function
from vllm_plugin.fusion.pass_manager import FusionPassManager
from vllm_plugin.fusion.patterns import Call, Half, Number, OneOf, Reshaped, Var, either_order
from vllm_plugin.fusion.rewrite import Rule, Target, require
from vllm_plugin.fusion.rules import RULES
from vllm_plugin.ops import fused


def test_rules_run_in_the_documented_order():
    table = (REPOSITORY_ROOT / "docs/fusion.md").read_text().split("\n## ")[1]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == [rule.name for rule in RULES]


def test_the_public_api_accepts_its_keyword_arguments():
    def run_layer(x, residual, norm_weight, *_):
        return (rms_norm(x, norm_weight, 0.5, None)[..., : WIDTH // 2] * 1,)

    def rewrite_match(m):
        require(condition=m["one"] == 1, reason="the factor is not 1")
        m.fuse(fused.RMS_NORM, m.rows(node=m["x"]), m.parameter(node=None) or m["weight"], m["eps"])
        require(condition=False, reason=f"declined at {m.root.name}")

    x = Reshaped(pattern=OneOf(Var(name="x")))
    norm = Call("vllm_ir::rms_norm", x, Var("weight"), Number(name="eps"), None, keep=False)
    half = Var(name="half", pattern=Half(which=0, pattern=norm))
    pattern = either_order(name="mul", first=half, second=Number("one"))
    rule = Rule(name="external", op=fused.RMS_NORM, pattern=pattern, rewrite=rewrite_match)
    traced, inputs = trace_function(run_layer, create_operands(), DYNAMIC_DIMS)
    module = traced.copy_module()
    result = FusionPassManager(Target(get_cpu_kernels(), {}), {}, [rule])(module, SMALL)
    assert result == ({"external": 0}, {"external": "declined at mul"})
    # A declined rewrite leaves none of the nodes that it inserted.
    assert "splice" not in module.code
    torch.testing.assert_close(module(*inputs), run_layer(*create_operands()))
