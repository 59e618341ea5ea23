"""Common subexpressions are computed once, unless their inputs or results are mutated."""

import pytest
import torch

from tests.support.graphs import assert_tensors_close, fuse_function


@pytest.mark.parametrize(
    ("mutate", "lookup_count"),
    [
        (lambda table, first: None, 1),
        (lambda table, first: table.mul_(2), 2),
        (lambda table, first: first[:1].add_(1), 2),
    ],
    ids=["no mutation", "input written", "result written"],
)
def test_a_repeated_lookup_is_shared_unless_mutated(mutate, lookup_count):
    def run_two_layers(positions, table):
        first = table[positions]
        mutate(table, first)
        return first * 2, table[positions] * 3

    result = fuse_function(run_two_layers, [torch.tensor([3, 0, 3]), torch.randn(5, 4)], {0: 0})
    assert result.module.code.count("[l_positions_]") == lookup_count
    assert_tensors_close(result.run(), result.run_unfused())


def test_graph_outputs_do_not_alias():
    args = [torch.tensor([3, 0, 3]), torch.randn(5, 4)]
    first, second = fuse_function(
        lambda positions, table: (table[positions], table[positions][1:]), args, {0: 0}
    ).run()
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()
