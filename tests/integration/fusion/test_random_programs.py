"""Fusion preserves the results of random programs of norms, matmuls, views and writes."""

from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear

from tests.support.dense_operands import (
    DYNAMIC_DIMS,
    WIDTH,
    add_rms_norm,
    create_operands,
    rms_norm,
    silu_mul,
)
from tests.support.graphs import LARGE, SMALL, assert_tensors_close, fuse_function
from vllm_plugin.ranges import TokenRange

OPS = {
    "norm": lambda a, b, norm_weight, weight, gate_up_weight: rms_norm(a, norm_weight, 0.25, None),
    "linear": lambda a, b, norm_weight, weight, gate_up_weight: linear(a, weight),
    "gated": lambda a, b, norm_weight, weight, gate_up_weight: silu_mul(linear(a, gate_up_weight)),
    "add": lambda a, b, *weights: a + b,
    "add_norm": lambda a, b, norm_weight, *_: add_rms_norm.default(a, b, norm_weight, 1e-3, None)[
        0
    ],
    "view": lambda a, b, *weights: a[None].view(-1, WIDTH),
    "column_major": lambda a, b, *weights: a.t().contiguous().t(),
    "write": lambda a, b, *weights: b.mul_(0.5),
    "write_row": lambda a, b, *weights: (b[:1].add_(1), a)[1],
}
FUSIBLE_PAIRS = [
    ("norm", "linear"),
    ("linear", "add"),
    ("linear", "add_norm"),
    ("add", "norm"),
    ("norm", "gated"),
]


def generate_op(name, max_first_distance=1):
    """Return a strategy for an op name, each operand's distance back, and whether it is output."""
    return st.tuples(name, st.integers(1, max_first_distance), st.integers(1, 4), st.booleans())


@st.composite
def generate_programs(draw):
    """Draw fusible pairs of ops, some with an arbitrary op between them."""
    program = []
    for start, end in draw(st.lists(st.sampled_from(FUSIBLE_PAIRS), min_size=2, max_size=4)):
        between = draw(
            st.lists(generate_op(st.sampled_from(sorted(OPS)), max_first_distance=2), max_size=1)
        )
        program += [draw(generate_op(st.just(start))), *between, draw(generate_op(st.just(end)))]
    return program


def test_fusion_preserves_the_results_of_random_programs():
    matched_rules = set()

    @settings(max_examples=80)
    @given(
        program=generate_programs(), compile_range=st.sampled_from([SMALL, LARGE, TokenRange(5, 5)])
    )
    def check_program(program, compile_range):
        def run_program(x, residual, *weights):
            values, outputs = [x, residual, x, residual], []
            for name, first, second, is_output in program:
                values.append(OPS[name](values[-first], values[-second], *weights))
                if is_output and first == second:
                    outputs.append(values[-1])
            return (*outputs, values[-1] * 1)

        result = fuse_function(
            run_program, create_operands(), DYNAMIC_DIMS, compile_range=compile_range
        )
        assert_tensors_close(result.run(), result.run_unfused())
        matched_rules.update(result.matches)

    check_program()
    # Equal results prove nothing about a rule that never ran.
    assert matched_rules >= {
        "add_rms_norm",
        "silu_mul",
        "linear_add",
        "gated_linear",
        "norm_linear",
    }
