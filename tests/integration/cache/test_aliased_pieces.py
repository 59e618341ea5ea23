"""Pieces with equal code are deduplicated only if their inputs have the same alias groups."""

import torch

from tests.support.graphs import trace_function
from tests.support.marks import cpu_only
from tests.support.tiny_models import create_session
from vllm_plugin.compiler.cache.index import RangeEntry
from vllm_plugin.compiler.codegen import RangeCodeGenerator
from vllm_plugin.compiler.split import split_graph
from vllm_plugin.ranges import TokenRange

pytestmark = cpu_only


@torch.library.custom_op("splice_tests::split_at", mutates_args=())
def split_at(x: torch.Tensor) -> torch.Tensor:
    """Return a copy of `x`. This is the splitting op."""
    return x.clone()


split_at.register_fake(torch.empty_like)


def update_pairs(a, b, c, d, e):
    """Run the same code on three pairs of tensors, of which only the last pair is aliased."""
    for written, read in (a, b), (c, d), (e, e.view_as(e)):
        split_at(a)
        written.add_(1)
        written.mul_(read)
    return split_at(a)


def test_a_piece_with_aliased_inputs_is_not_compiled_by_inductor(configure):
    traced, _ = trace_function(update_pairs, [torch.ones(4, 8) for _ in range(5)], {})
    session = create_session(configure(), cache_directory=None)
    # Only the choice of pieces for Inductor is tested, so every lookup is a cache hit.
    session.files.load_compiled = lambda file: file.forward
    entry = RangeEntry({}, {}, [])
    split = split_graph(traced.copy_module().graph, ["splice_tests::split_at"])
    RangeCodeGenerator(session, traced, TokenRange(1, 8), entry).generate_code(split)
    *_, first, second, aliased = entry.pieces.values()
    assert first == second
    assert (first in entry.compiled, aliased in entry.compiled) == (True, False)
