"""The rules for norms, GELU and scaled adds, with the NPU's kernels."""

import pytest
from torch.nn.functional import gelu

from tests.npu.fake_cann import instruments
from tests.npu.serving import needs_fake_cann
from tests.npu.test_rules import fuse_on_npu
from tests.support.graphs import assert_tensors_close
from tests.support.rule_variants import ModelOps, create_operands

NAMES = "x", "residual", "parallel", "gate_up", "norm_weight", "inner_weight", "bias", "sum_scale"
# A rule, a function of a ModelOps that it matches once, and the launches of the fused graph.
CASES = [
    ("norm", lambda o: o.norm(o["x"], "layer"), 1),
    ("norm", lambda o: o.norm(o["x"], "offset"), 1),
    ("norm", lambda o: o.decomposed_norm(o["x"], is_centered=False), 1),
    ("add_norm", lambda o: o.norm(o.add(o["x"]), "layer"), 1),
    ("add_norm", lambda o: o.add_norm(o["x"], "offset"), 2),
    ("add_norm", lambda o: o.decomposed_norm(o.add(o["x"] + o["parallel"])), 2),
    ("scaled_add_norm", lambda o: o.norm(o.add(o.scale(o["x"]))), 2),
    ("sandwich_norm", lambda o: o.add_norm(o.norm(o["x"], "offset", "inner_weight"), "offset"), 3),
    ("sandwich_norm", lambda o: o.norm(o.add(o.norm(o["x"], "rms", "inner_weight"))), 2),
    (
        "sandwich_norm",
        lambda o: o.norm(o.add(o.norm(o["x"], "rms", "inner_weight")) * o["sum_scale"]),
        4,
    ),
    ("scaled_add", lambda o: o.add(o.scale(o["x"])), 1),
    ("gelu_mul", lambda o: o.act_mul(o["gate_up"], gelu), 1),
    ("gelu_mul", lambda o: o.act_mul(o["gate_up"], o.gelu), 1),
    ("gelu", lambda o: gelu(o["x"]), 1),
    ("gelu", lambda o: o.gelu(o["x"]), 1),
]


@needs_fake_cann
@pytest.mark.parametrize(("rule", "variant", "launch_count"), CASES, ids=[c[0] for c in CASES])
def test_a_rule_preserves_the_result_in_few_launches(rule, variant, launch_count):
    def run_variant(*values):
        operands = dict(zip(NAMES, values, strict=True))
        return (variant(ModelOps(operands, lambda x: x, lambda value: value, None)),)

    args = [create_operands()[name].half() for name in NAMES]
    fused = fuse_on_npu(run_variant, [x.npu() for x in args], dict.fromkeys(range(4), 0))
    assert fused.matches == {rule: 1}
    with instruments.capture_activity() as activity:
        (actual,) = fused.module(*fused.inputs)
    assert len(activity.launches) == launch_count, activity.launches
    (expected,) = run_variant(*(x.float() for x in args))
    assert_tensors_close([actual.cpu()], [expected.half()])


@pytest.mark.parametrize("reader", [None, "output", "view", "addend", "caller"])
def test_an_in_place_product_is_fused_only_if_nothing_else_reads_it(reader):
    def add_scaled(x, shared):
        routed = x if reader == "caller" else x.neg()
        view = routed[:1]
        routed *= 2.5
        result = (view.expand_as(routed) if reader == "addend" else shared) + routed
        if reader == "view":
            return result, view.neg()
        return (result, routed) if reader == "output" else (result,)

    args = [create_operands()[name].half().npu() for name in ("x", "residual")]
    fused = fuse_on_npu(add_scaled, args, {0: 0, 1: 0})
    assert fused.matches == ({} if reader else {"scaled_add": 1})
    assert_tensors_close(fused.run(), fused.run_unfused())
