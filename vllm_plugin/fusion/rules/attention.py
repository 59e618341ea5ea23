"""The rule that fuses attention with the rotary embedding and KV write before it."""

from vllm_plugin.fusion.patterns import ANY, Call, OneOf, Var
from vllm_plugin.fusion.rewrite import DeclineError, Match, Replacements, Rule, require
from vllm_plugin.fx.nodes import get_arguments
from vllm_plugin.ops import ATTENTION_OP, fused

_LAYER, _OUTPUT = Var("layer"), Var("output")
# The layer name is the last argument of `rope_kv_write`.
_OPERANDS = [ANY] * (len(fused.ROPE_KV_WRITE.target._schema.arguments) - 1)
_ROPE = Var("rope", Call("splice::rope_kv_write", *_OPERANDS, _LAYER))
_QUERY, _KEY, _KV_DEPENDENCY = (Call("getitem", _ROPE, index) for index in range(3))
_PATTERN = OneOf(
    Call(ATTENTION_OP, _QUERY, _KEY, ANY, _OUTPUT, _LAYER, None, None, _KV_DEPENDENCY, None),
    # A layer that shares another's KV cache.
    Call(ATTENTION_OP, _QUERY, None, None, _OUTPUT, _LAYER, None, None, None, None),
)


def _fuse_rope_attention(m: Match) -> Replacements:
    softmax = m.get_attention(m["layer"]).softmax
    if isinstance(softmax, str):
        raise DeclineError(softmax)
    query, *operands, layer = get_arguments(m["rope"]) or ()
    output = m.get_spec(m["output"])
    require(output.shape == m.get_spec(query).shape, "attention's output and query shapes differ")
    require(output.is_contiguous, "layout: attention's output is not contiguous")
    m.fuse(fused.ROPE_ATTENTION, query, *operands, *softmax, m["output"], layer)
    return {}


# attention(rope_kv_write(q, k, v))
RULES = (Rule("rope_attention", fused.ROPE_ATTENTION, _PATTERN, _fuse_rope_attention),)
