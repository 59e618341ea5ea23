"""The serialisation and the fingerprints of values."""

import json
import operator

import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._sympy.functions import FloorDiv
from vllm.utils.torch_utils import LayerName

from vllm_plugin.compiler.cache.encoding import Encoder, SerializationError, decode_value
from vllm_plugin.compiler.cache.fingerprints import Fingerprinter
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops import fused

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
literals = [..., slice(None, 3, 2), torch.bfloat16, torch.contiguous_format, torch.device("cpu")]
sizes = [NUM_TOKENS, 3 * NUM_TOKENS + 1, FloorDiv(NUM_TOKENS, 2), sympy.Symbol("s0", integer=True)]
functions = [operator.add, torch.cat, torch.nn.functional.linear, torch.ops.aten.add]
atoms = scalars | st.sampled_from(
    [*literals, *sizes, *functions, fused.SILU_MUL.target, LayerName("a'\nb")]
)


def generate_nested(leaves):
    """Return a strategy for nested lists and tuples of the strategy `leaves`."""
    return st.recursive(leaves, lambda inner: st.lists(inner) | st.lists(inner).map(tuple))


def encode_and_decode(value):
    """Return `value` after a round trip through JSON text."""
    return decode_value(json.loads(json.dumps(Encoder()(value))))


@given(generate_nested(atoms) | st.dictionaries(st.text(), atoms))
def test_a_value_round_trips_through_json(value):
    assert encode_and_decode(value) == value
    assert Encoder()(encode_and_decode(value)) == Encoder()(value)


def test_a_round_trip_preserves_aliasing():
    spec, other = (
        TensorSpec.from_shape((NUM_TOKENS, 8), torch.half, torch.device("cpu")) for _ in "ab"
    )
    base, view, unrelated = encode_and_decode((spec, spec.view_as_rows(4), other))
    assert (base, view) == (spec, spec.view_as_rows(4))
    assert base.storage == view.storage != unrelated.storage


@pytest.mark.parametrize("value", [lambda: 0, object(), torch.ones(1)], ids=type)
def test_a_value_without_an_import_name_is_rejected(value):
    with pytest.raises(SerializationError):
        Encoder()(value)


@given(generate_nested(scalars), generate_nested(scalars))
def test_fingerprints_are_equal_only_for_the_same_value_of_the_same_type(first, second):
    assert (Fingerprinter()(first) == Fingerprinter()(second)) == (repr(first) == repr(second))
