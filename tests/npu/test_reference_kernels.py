"""The reference kernels against torch_npu's schemas and shape functions, and plain torch."""

# ruff: noqa: C408 (the dicts are keyword arguments, and read as calls)

from itertools import accumulate

import pytest
import torch
from torch import bfloat16, float16, float32, int8, int32, int64
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.npu.fake_cann.reference import KERNELS

ATTENTION = "npu_fused_infer_attention_score"
MASK = torch.ones(2048, 2048, dtype=int8).triu(1)
_generator = torch.Generator().manual_seed(0)


def create_random(*shape, dtype=bfloat16):
    """Return uniform values in [-1, 1], or in [-127, 127] for an integer `dtype`."""
    uniform = torch.rand(shape, generator=_generator) * 2 - 1
    return (uniform if dtype.is_floating_point else uniform * 127).to(dtype)


def create_tensor(values, dtype=int32):
    """Return a tensor of `values`."""
    return torch.tensor(values, dtype=dtype)


def make_strided(tensor):
    """Return a non-contiguous copy of `tensor`."""
    return torch.stack([tensor, tensor], -1)[..., 0]


X, GAMMA, WEIGHT = create_random(4, 64), create_random(64), create_random(8, 64, dtype=int8).T
ADD_NORM = dict(x1=X, x2=create_random(4, 64), gamma=GAMMA)
PAGED = dict(
    query=create_random(9, 4, 16),
    key=create_random(6, 128, 32),
    value=create_random(6, 128, 32),
    atten_mask=MASK,
    actual_seq_lengths=[1, 2, 6, 9],
    actual_seq_lengths_kv=[130, 200, 4, 129],
    # Entries beyond a request's length are never read.
    block_table=create_tensor([[3, 1], [3, 5], [2, -7], [4, 0]]),
    num_heads=4,
    num_key_value_heads=2,
    scale=2.0,
    input_layout="TND",
    sparse_mode=3,
    block_size=128,
)
VALID_CALLS = {
    ATTENTION: PAGED,
    f"{ATTENTION}.out": dict(**PAGED, out=[create_random(9, 4, 16), create_random(1)]),
    "npu_scatter_pa_kv_cache": dict(
        key=create_random(2, 2, 16),
        value=create_random(2, 2, 16),
        key_cache=create_random(2, 128, 2, 16),
        value_cache=create_random(2, 128, 2, 16),
        slot_mapping=create_tensor([130, 5]),
        cache_mode="Norm",
    ),
    "npu_rms_norm": dict(input=X, gamma=GAMMA),
    "npu_add_rms_norm": ADD_NORM,
    "npu_add_rms_norm_quant": dict(**ADD_NORM, scales1=GAMMA * 0 + 2**-5, zero_points1=None),
    "npu_add_rms_norm_dynamic_quant": dict(**ADD_NORM, output_mask=[True, False]),
    "npu_gemma_rms_norm": dict(input=X, gamma=GAMMA),
    "npu_add_layer_norm": dict(**ADD_NORM, beta=GAMMA, additional_output=True),
    "npu_gelu": dict(input=X),
    "npu_geglu": dict(input=X, activate_left=True),
    "npu_top_k_top_p": dict(logits=X, p=X[:, 0].abs(), k=create_tensor([1, 2, 64, 9])),
    "npu_qkv_rms_norm_rope_cache": dict(
        qkv=create_random(2, 512),
        **{name: create_random(128) for name in ("q_gamma", "k_gamma")},
        **{name: create_random(2, 128) for name in ("cos", "sin")},
        **{name: create_random(1, 8, 32, 16) for name in ("k_cache", "v_cache")},
        index=create_tensor([-1, 31], int64),
        q_out=create_random(2, 256),
        qkv_size=[1, 2, 4, 128],
        head_nums=[2, 1, 1],
        is_output_qkv=True,
    ),
    "npu_swiglu": dict(input=X),
    "npu_dequant_swiglu_quant": dict(x=X, activate_left=True, quant_mode=1),
    "npu_swiglu_quant": dict(x=X, activate_left=True, quant_mode=1),
    "npu_mrope": dict(
        positions=create_tensor([0, 7, 2, 3], int64),
        query=create_random(4, 128),
        key=X,
        cos_sin_cache=create_random(8, 32),
        head_size=64,
    ),
    "npu_rotary_mul": dict(
        input=create_random(1, 4, 2, 64),
        r1=create_random(1, 4, 1, 64),
        r2=create_random(1, 4, 1, 64),
    ),
    "npu_apply_rotary_pos_emb": dict(
        query=create_random(4, 2, 64),
        key=create_random(4, 1, 64),
        cos=X[:, None],
        sin=create_random(4, 1, 64),
        layout="TND",
    ),
    "npu_quantize": dict(input=X, scales=GAMMA, zero_points=None, dtype=12),
    "npu_dynamic_quant": dict(input=X),
    "npu_quant_matmul": dict(
        x1=create_random(4, 64, dtype=int8),
        x2=WEIGHT,
        scale=create_random(8, dtype=float32),
        pertoken_scale=create_random(4, dtype=float32),
        output_dtype=15,
    ),
    "npu_mm_all_reduce_base": dict(
        x1=X, x2=create_random(8, 64).T, hcom="group", bias=create_random(8)
    ),
    "npu_mm_reduce_scatter_base": dict(
        input=create_random(4, 256),
        x2=create_random(8, 256).T,
        hcom="group",
        world_size=2,
        comm_mode="aiv",
    ),
    "npu_recurrent_gated_delta_rule": dict(
        query=create_random(2, 1, 16),
        key=create_random(2, 1, 16),
        value=create_random(2, 2, 8),
        state=create_random(3, 2, 8, 16),
        beta=create_random(2, 2).abs(),
        scale=0.25,
        actual_seq_lengths=create_tensor([1, 1]),
        ssm_state_indices=create_tensor([2, 0]),
        g=-create_random(2, 2, dtype=float32).abs(),
    ),
    "npu_clipped_swiglu": dict(x=X),
    "npu_moe_gating_top_k": dict(x=create_random(4, 6), k=2, group_count=2, norm_type=1),
    "npu_moe_gating_top_k_softmax": dict(x=create_random(4, 3), k=2),
    "npu_moe_init_routing_v2": dict(
        x=X,
        expert_idx=create_tensor([[0, 2], [2, 1], [1, 0], [2, 0]]),
        expert_num=3,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
    ),
    "npu_grouped_matmul": dict(
        x=[X],
        weight=[create_random(3, 8, 64).mT],
        group_list=create_tensor([1, 1, 4], int64),
        split_item=2,
        group_type=0,
    ),
    "npu_moe_token_unpermute": dict(
        permuted_tokens=X, sorted_indices=create_tensor([2, 0, 3, 1]), probs=create_random(2, 2)
    ),
}
STATIC_SWIGLU = dict(
    quant_mode=0, smooth_scales=create_tensor([64], float32), offsets=create_tensor([3], float32)
)
BSND = dict(query=create_random(4, 2, 4, 16), actual_seq_lengths=None, input_layout="BSND")
INT8_GROUPS = dict(
    x=[torch.ones(4, 64, dtype=torch.int8)],
    weight=[torch.ones(3, 64, 8, dtype=torch.int8)],
    scale=[torch.ones(3, 8)],
    per_token_scale=[torch.ones(4)],
    group_list=create_tensor([1, 0, 3], int64),
    group_list_type=1,
    output_dtype=5,
)
INT4_GROUPS = INT8_GROUPS | dict(
    x=[torch.ones(4, 64, dtype=torch.int8)],
    weight=[torch.ones(3, 64, 1, dtype=torch.int32)],
    scale=[torch.ones(3, 1, 8, dtype=int64)],
    bias=[torch.ones(3, 8)],
)
VARIANTS = [
    ("npu_grouped_matmul", INT8_GROUPS),
    (ATTENTION, dict(softmax_lse_flag=True)),
    (ATTENTION, BSND),
    ("npu_rms_norm", dict(input=create_random(2, 3, 64))),
    ("npu_swiglu_quant", STATIC_SWIGLU),
    ("npu_mrope", dict(rotary_mode="interleave", mrope_section=[0, 0, 0])),
    ("npu_quantize", dict(scales=create_random(1), zero_points=create_random(1), div_mode=False)),
    ("npu_quant_matmul", dict(output_dtype=5, bias=create_random(8, dtype=float16))),
    ("npu_quant_matmul", dict(output_dtype=None, pertoken_scale=None)),
    ("npu_moe_gating_top_k_softmax", dict(x=create_random(2, 4, 3))),
    ("npu_moe_init_routing_v2", dict(active_expert_range=[1, 3], row_idx_type=1)),
    ("npu_moe_token_unpermute", dict(probs=None)),
]
SMALL_BLOCKS = dict(key=create_random(6, 112, 32), value=create_random(6, 112, 32), block_size=112)
INVALID_CALLS = [
    (ATTENTION, dict(input_layout="BSH"), "input_layout"),
    (ATTENTION, dict(query=PAGED["query"].float()), "query must have dtype"),
    (ATTENTION, dict(key=make_strided(PAGED["key"])), "key must be contiguous"),
    (ATTENTION, dict(num_key_value_heads=3), "must divide"),
    (ATTENTION, SMALL_BLOCKS, "multiple of 128"),
    (ATTENTION, dict(actual_seq_lengths=[1, 2, 6, 8]), "must end at 9"),
    (ATTENTION, dict(actual_seq_lengths=[1, 6, 2, 9]), "cumulative"),
    (ATTENTION, dict(actual_seq_lengths=[0, 1, 2, 6, 9]), "a row per request"),
    (ATTENTION, dict(actual_seq_lengths_kv=[257, 200, 4, 129]), "too narrow"),
    (ATTENTION, dict(actual_seq_lengths_kv=[130, 200, 129, 129]), "entries of block_table"),
    (ATTENTION, dict(block_table=PAGED["block_table"].long()), "block_table must have dtype"),
    (ATTENTION, dict(atten_mask=None), "needs an atten_mask"),
    (ATTENTION, dict(atten_mask=MASK.T.contiguous()), "above the diagonal"),
    (ATTENTION, dict(query_rope=create_random(9, 4, 64)), "query_rope and key_rope"),
    (ATTENTION, dict(pse_shift=X), "pse_shift"),
    (f"{ATTENTION}.out", dict(out=[create_random(9, 64), create_random(1)]), "out must have shape"),
    ("npu_scatter_pa_kv_cache", dict(cache_mode="PA_NZ"), "cache_mode"),
    ("npu_scatter_pa_kv_cache", dict(slot_mapping=create_tensor([3, -1])), "from 0 to 255"),
    ("npu_scatter_pa_kv_cache", dict(slot_mapping=create_tensor([3, 3])), "unique"),
    ("npu_scatter_pa_kv_cache", dict(value=make_strided(create_random(2, 2, 16))), "contiguous"),
    ("npu_rms_norm", dict(gamma=GAMMA.float()), "gamma must have dtype"),
    ("npu_rms_norm", dict(input=GAMMA), "2 to 8 dimensions"),
    ("npu_add_rms_norm", dict(x2=X[:1]), "x2 must have shape"),
    ("npu_add_rms_norm_quant", dict(scales1=create_random(1)), "scales1 must have shape"),
    ("npu_add_rms_norm_quant", dict(scales1=GAMMA.float()), "scales1 must have dtype"),
    ("npu_add_rms_norm_dynamic_quant", dict(x1=X[:0], x2=X[:0]), "empty"),
    ("npu_gemma_rms_norm", dict(input=make_strided(X)), "input must be contiguous"),
    ("npu_add_layer_norm", dict(beta=GAMMA[:8]), "beta must have shape"),
    ("npu_geglu", dict(approximate=2), "approximate"),
    ("npu_top_k_top_p", dict(p=torch.ones(4)), "p must have dtype"),
    ("npu_top_k_top_p", dict(k=create_tensor([1, 2, 65, 9])), "from 1 to 64"),
    ("npu_top_k_top_p", dict(p=None, k=None), "both be None"),
    ("npu_qkv_rms_norm_rope_cache", dict(qkv_size=[1, 2, 8, 64]), "head_size"),
    ("npu_qkv_rms_norm_rope_cache", dict(qkv_size=[2, 1, 4, 128]), "too few blocks"),
    ("npu_qkv_rms_norm_rope_cache", dict(cache_mode="Norm"), "cache_mode"),
    ("npu_swiglu", dict(input=create_random(4, 7)), "even"),
    ("npu_dequant_swiglu_quant", dict(x=X.float()), "must have dtype"),
    ("npu_swiglu_quant", dict(x=create_random(1, 8194)), "to 8192"),
    ("npu_swiglu_quant", dict(smooth_scales=torch.ones(32)), "smooth_scales must have shape"),
    ("npu_swiglu_quant", STATIC_SWIGLU | dict(offsets=None), "needs both"),
    ("npu_mrope", dict(rotary_mode="interleaved"), "rotary_mode"),
    ("npu_mrope", dict(cos_sin_cache=create_random(8, 16)), "multiples of 32"),
    ("npu_mrope", dict(cos_sin_cache=create_random(7, 32)), "entries of positions"),
    (
        "npu_rotary_mul",
        dict(r1=create_random(1, 1, 1, 32), r2=create_random(1, 1, 1, 32)),
        "no layout",
    ),
    ("npu_apply_rotary_pos_emb", dict(query=create_random(4, 2, 32)), "head_size"),
    ("npu_quantize", dict(scales=GAMMA.float()), "scales must have dtype"),
    ("npu_quantize", dict(scales=GAMMA.float(), div_mode=False), "scales must have dtype"),
    ("npu_dynamic_quant", dict(input=X.float()), "input must have dtype"),
    ("npu_quant_matmul", dict(output_dtype=None), "with a pertoken_scale"),
    ("npu_quant_matmul", dict(pertoken_scale=torch.ones(4, 1)), "pertoken_scale must have shape"),
    ("npu_quant_matmul", dict(output_dtype=5, pertoken_scale=None, bias=torch.ones(8)), "bias"),
    ("npu_quant_matmul", dict(x2=make_strided(WEIGHT)), "transposed view"),
    ("npu_mm_all_reduce_base", dict(x1=create_random(64, 4).T), "x1 must be contiguous"),
    ("npu_mm_reduce_scatter_base", dict(input=create_random(3, 256)), "must divide"),
    ("npu_moe_gating_top_k", dict(group_count=3), "above 2 experts"),
    ("npu_moe_gating_top_k_softmax", dict(k=4), "k must be"),
    ("npu_moe_init_routing_v2", dict(expert_num=2), "entries of expert_idx"),
    ("npu_grouped_matmul", dict(group_list=create_tensor([1, 1, 4])), "group_list must have dtype"),
    ("npu_grouped_matmul", dict(group_list_type=1), "at most 4 rows"),
    ("npu_moe_token_unpermute", dict(sorted_indices=create_tensor([2, 0, 3, -2])), "from 0 to 3"),
    ("npu_grouped_matmul", INT4_GROUPS | dict(bias=None), "need a bias"),
    (
        "npu_grouped_matmul",
        INT4_GROUPS | dict(scale=[torch.ones(3, 1, 8)]),
        "scale must have dtype",
    ),
    ("npu_grouped_matmul", INT8_GROUPS | dict(output_dtype=15), "scale must have dtype"),
]


def get_overload(name):
    """Return the overload `name` of `torch.ops.npu`."""
    op, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.npu, op), variant or "default")


def run_kernel(name, **changes):
    """Call a reference kernel with the schema's defaults, its valid arguments and `changes`."""
    schema = get_overload(name)._schema.arguments
    defaults = {entry.name: entry.default_value for entry in schema if entry.has_default_value()}
    return KERNELS[name](**defaults | VALID_CALLS[name] | changes)


def assert_quantized_close(quantized, exact):
    """Assert that `quantized` is within 1 of `exact`, saturated to int8."""
    assert_close(quantized.float(), exact.float().clamp(-128, 127), atol=1, rtol=0)


def test_every_kernel_has_a_valid_call():
    assert VALID_CALLS.keys() == KERNELS.keys()


# The `.out` overload has no Meta kernel.
@pytest.mark.parametrize(
    ("name", "changes"), [(n, {}) for n in VALID_CALLS if "." not in n] + VARIANTS
)
def test_result_shapes_and_dtypes_match_the_meta_kernel(name, changes):
    on_meta = tree_map_only(
        torch.Tensor, lambda tensor: tensor.to("meta"), VALID_CALLS[name] | changes
    )
    expected = tree_leaves(get_overload(name)(**on_meta))
    results = run_kernel(name, **changes)
    if "world_size" in on_meta:  # The collective after the kernel scatters the rows.
        results = results.chunk(on_meta["world_size"])[0]
    for result, meta in zip(tree_leaves(results), expected, strict=True):
        assert result is None or (result.shape, result.dtype) == (meta.shape, meta.dtype)


@pytest.mark.parametrize(("name", "changes", "constraint"), INVALID_CALLS)
def test_a_violated_constraint_is_named(name, changes, constraint):
    with pytest.raises(ValueError, match=f"^{name}: .*{constraint}"):
        run_kernel(name, **changes)


@pytest.mark.parametrize("window", [None, 1, 3])
@pytest.mark.parametrize("query_lengths", [[1, 1, 1, 1], [1, 1, 4, 3], [130, 0, 2, 129]])
def test_attention_matches_torch(query_lengths, window):
    query = create_random(sum(query_lengths), 4, 16)
    band = dict(sparse_mode=4, pre_tokens=window - 1, next_tokens=0) if window else {}
    batch = dict(query=query, actual_seq_lengths=list(accumulate(query_lengths)), **band)
    output = torch.empty_like(query)
    run_kernel(f"{ATTENTION}.out", out=[output, create_random(1)], **batch)

    for request, length in enumerate(PAGED["actual_seq_lengths_kv"]):
        blocks = PAGED["block_table"][request].clamp(min=0)
        keys, values = (PAGED[kind][blocks].view(-1, 2, 16)[:length] for kind in ("key", "value"))
        rows = query_lengths[request]
        visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
        expected = functional.scaled_dot_product_attention(
            *(
                x.float().transpose(0, 1)
                for x in (query.split(query_lengths)[request], keys, values)
            ),
            attn_mask=visible[length - rows :],
            scale=PAGED["scale"],
            enable_gqa=True,
        )
        assert_close(output.split(query_lengths)[request], expected.transpose(0, 1).to(bfloat16))


def find_nan_rows(**changes):
    """Run attention with `changes`, and return the indices of the output rows that have a NaN."""
    return (
        run_kernel(ATTENTION, **changes)[0].isnan().flatten(1).any(1).nonzero().flatten().tolist()
    )


def test_a_query_that_sees_no_key_gives_nan():
    assert find_nan_rows(actual_seq_lengths_kv=[0, 200, 1, 129]) == [0, 2, 3, 4]


@pytest.mark.parametrize("kind", ["key", "value"])
def test_a_masked_nan_propagates_to_the_requests_that_list_its_block(kind):
    cache = PAGED[kind].clone()
    cache[2, 100] = torch.nan
    assert find_nan_rows(**{kind: cache}) == [2, 3, 4, 5]


def test_scatter_writes_only_its_slots():
    caches = {kind: torch.zeros(2, 128, 2, 16, dtype=bfloat16) for kind in ("key", "value")}
    run_kernel("npu_scatter_pa_kv_cache", key_cache=caches["key"], value_cache=caches["value"])
    for kind, cache in caches.items():
        assert_close(cache[[1, 0], [2, 5]], VALID_CALLS["npu_scatter_pa_kv_cache"][kind])
        assert cache.flatten(2).any(2).sum() == 2


def test_norms_match_torch():
    residual_sum = X + ADD_NORM["x2"]
    normed = functional.rms_norm(residual_sum.float(), [64], GAMMA.float(), 1e-6)
    assert_close(run_kernel("npu_rms_norm", input=residual_sum)[0], normed.to(bfloat16))
    assert_close(run_kernel("npu_add_rms_norm")[::2], (normed.to(bfloat16), residual_sum))
    assert_quantized_close(run_kernel("npu_add_rms_norm_quant")[0], normed * 32)
    quantized, _, _, scales, _ = run_kernel("npu_add_rms_norm_dynamic_quant")
    assert_close(scales, normed.abs().amax(1) / 127)
    assert_quantized_close(quantized, normed / scales[:, None])


def test_quantize_divides_or_multiplies():
    step = torch.full([64], 2**-8, dtype=bfloat16)
    assert_quantized_close(run_kernel("npu_quantize", scales=step), X * 256)
    assert_quantized_close(run_kernel("npu_quantize", scales=1 / step, div_mode=False), X * 256)


def test_swiglu_quant_returns_the_reciprocal_of_the_dynamic_scale():
    activated = run_kernel("npu_swiglu")
    quantized, scales = run_kernel("npu_dynamic_quant", input=activated)
    fused, multipliers = run_kernel("npu_swiglu_quant")
    assert_quantized_close(fused, quantized)
    assert_close(1 / multipliers, scales, atol=0, rtol=2**-8)
    assert_quantized_close(
        run_kernel("npu_swiglu_quant", **STATIC_SWIGLU)[0], activated.float() * 64 + 3
    )


@pytest.mark.parametrize(("mode", "pairs"), [("half", (2, 16)), ("interleave", (16, 2))])
def test_rope_multiplies_pairs_as_complex_numbers(mode, pairs):
    def view_as_complex(key):
        return torch.complex(*key[:, :32].float().view(4, *pairs).unbind(1 + pairs.index(2)))

    valid = VALID_CALLS["npu_mrope"]
    rotations = torch.complex(*valid["cos_sin_cache"][valid["positions"]].float().chunk(2, 1))
    _, key = run_kernel("npu_mrope", rotary_mode=mode)
    assert_close(view_as_complex(key), view_as_complex(X) * rotations, atol=0.01, rtol=0.01)
    assert_close(key[:, 32:], X[:, 32:])


def test_apply_rotary_pos_emb_works_in_place():
    valid, query = VALID_CALLS["npu_apply_rotary_pos_emb"], create_random(4, 2, 64)
    expected = run_kernel(
        "npu_rotary_mul", input=query[None], r1=valid["cos"][None], r2=valid["sin"][None]
    )
    run_kernel("npu_apply_rotary_pos_emb", query=query)
    assert_close(query, expected[0])


def test_quant_matmul_accumulates_exactly():
    x1, x2 = create_random(4, 8192, dtype=int8).abs(), create_random(8192, 8, dtype=int8).abs()
    product = run_kernel("npu_quant_matmul", x1=x1, x2=x2, pertoken_scale=None, output_dtype=int32)
    assert_close(product, x1.int() @ x2.int())


def test_quant_matmul_scales_only_an_int32_bias():
    valid, bias = VALID_CALLS["npu_quant_matmul"], torch.full([8], 9000)
    product = valid["x1"].float() @ WEIGHT.float()
    scales = valid["pertoken_scale"][:, None] * valid["scale"]
    assert_close(
        run_kernel("npu_quant_matmul", bias=bias.int()), ((product + bias) * scales).bfloat16()
    )
    assert_close(
        run_kernel("npu_quant_matmul", bias=bias.float()), (product * scales + bias).bfloat16()
    )


def test_the_moe_ops_compose_into_a_mixture():
    x, (weight,) = X.float(), VALID_CALLS["npu_grouped_matmul"]["weight"]
    probs, experts, _ = run_kernel(
        "npu_moe_gating_top_k_softmax", x=create_random(4, 3, dtype=float32)
    )
    expanded, rows, counts, _ = run_kernel("npu_moe_init_routing_v2", x=x, expert_idx=experts)
    groups = dict(x=[expanded], weight=[weight.float()], group_list=counts, group_list_type=1)
    (products,) = run_kernel("npu_grouped_matmul", **groups)
    mix = run_kernel(
        "npu_moe_token_unpermute", permuted_tokens=products, sorted_indices=rows, probs=probs
    )
    assert_close(mix, torch.einsum("tk,teko,te->to", x, weight.float()[experts], probs))
