"""Dispatch and warmup coverage, over arbitrary ranges and sizes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_plugin.ranges import RangePlan

token_counts = st.lists(st.integers(1, 48), max_size=10)
plan_arguments = {
    "max_tokens": st.integers(1, 40),
    "endpoints": token_counts,
    "sizes": token_counts,
}


@settings(max_examples=300)
@given(**plan_arguments)
def test_a_single_size_takes_precedence_over_its_enclosing_range(max_tokens, endpoints, sizes):
    plan = RangePlan(max_tokens, endpoints, sizes)
    for num_tokens in range(1, max_tokens + 1):
        start = 1 + max((end for end in endpoints if end < num_tokens), default=0)
        end = min([max_tokens, *(end for end in endpoints if end >= num_tokens)])
        assert plan.get_range(num_tokens) == (
            (num_tokens, num_tokens) if num_tokens in sizes else (start, end)
        )
    assert plan.ranges == sorted(
        {plan.get_range(num_tokens) for num_tokens in range(1, max_tokens + 1)}
    )


@settings(max_examples=300)
@given(**plan_arguments)
def test_each_range_lists_exactly_the_token_counts_that_dispatch_to_it(
    max_tokens, endpoints, sizes
):
    plan = RangePlan(max_tokens, endpoints, sizes)
    for compile_range in plan.ranges:
        expected = [n for n in range(1, max_tokens + 1) if plan.get_range(n) == compile_range]
        assert plan.get_token_counts(compile_range) == expected != []


def test_a_compile_size_at_an_endpoint_does_not_warm_the_range_below():
    plan = RangePlan(64, [8], [1, 8])
    assert plan.get_token_counts(plan.get_range(4)) == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("num_tokens", [0, 65])
def test_a_count_outside_every_range_is_an_error(num_tokens):
    with pytest.raises(ValueError, match=f"num_tokens={num_tokens} .* 1-64"):
        RangePlan(64, [8]).get_range(num_tokens)
