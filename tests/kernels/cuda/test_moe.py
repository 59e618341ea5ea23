"""The MoE kernels against their references, and the reference's routing against vLLM's."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

from tests.kernels.cuda.operands import (
    DEVICE,
    INTERPRETED,
    assert_close,
    create_random,
    create_strided_rows,
    few_examples,
    poison_allocations,
)
from vllm_plugin.compiler.self_check import check_every_kernel
from vllm_plugin.devices.cuda.kernels import moe, moe_routing, moe_tilings
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.ops import moe_decode
from vllm_plugin.ops.kernel_set import Kernel, KernelSet
from vllm_plugin.ops.moe_layer import ROW_ORDERS, ExpertLayout, Routing

# NumPy reports the NaNs that some tests pass on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
dtypes = st.sampled_from([torch.float16, torch.bfloat16])
token_counts = st.sampled_from([1, 2, 5, 16])
seeds = st.integers(0, 2**16)
# Large tiles, because the interpreter's time is proportional to the number of programs.
FAST_TILING = moe_tilings.MoeTiling(128, 64, 2, 3, 64, 32, 4, 3, 1) if INTERPRETED else None
# Pairs of the weights' scaling and the inputs'.
FP8_SCHEMES = [
    ("tensor", "static"),
    ("channel", "token"),
    ("block", "group"),
    ("block", "group_ue8m0"),
]


def create_layer(dtype, num_tokens, hidden_size, layout, seed=0):
    """Return random inputs, logits and weights."""
    torch.manual_seed(seed)
    x = create_random(dtype, num_tokens, hidden_size, scale=0.3)
    weights = moe_decode.create_expert_weights(x, layout, torch.Generator(DEVICE).manual_seed(seed))
    return x, create_random(torch.float32, num_tokens, layout.num_experts), weights


def check_moe(*arguments, tiling=FAST_TILING):
    """Compare the kernels with the reference on `arguments`."""
    expected = moe_decode.moe_decode(*arguments)
    # An activation near a rounding boundary may round to either FP8 value.
    min_rtol = 1e-2 if arguments[5].scaling else 0
    # On a GPU the second call takes the launcher's fast path.
    for _ in range(1 if INTERPRETED else 2):
        with poison_allocations():
            assert_close(moe.moe_decode(*arguments, tiling=tiling), expected, min_rtol)


@few_examples
@given(dtypes, token_counts, st.sampled_from([48, 1030]), st.booleans(), st.booleans(), seeds)
def test_the_router_matches_its_reference(dtype, num_tokens, width, has_norm, is_float32, seed):
    torch.manual_seed(seed)
    weight_dtype = torch.float32 if is_float32 else dtype
    x, weight = create_strided_rows(dtype, num_tokens, width), create_random(weight_dtype, 6, width)
    norm_weight = create_random(dtype, width) if has_norm else None
    arguments = x, norm_weight, 1e-2, weight, 6, weight_dtype, weight_dtype
    with poison_allocations():
        normed, logits = moe_routing.moe_router(*arguments)
    assert_close(normed, moe_decode.moe_router(*arguments)[0])
    assert_close(
        logits.to(weight_dtype),
        moe_decode.moe_router(normed, None, *arguments[2:])[1].to(weight_dtype),
    )
    assert logits.equal(logits.to(weight_dtype).float())


@settings(max_examples=10)
@given(st.data(), dtypes, token_counts, seeds)
def test_the_experts_match_their_reference(data, dtype, num_tokens, seed):
    def draw(*options):
        return data.draw(st.sampled_from(options))

    scaling, input_scaling = draw((None, None), (None, None), *FP8_SCHEMES)
    hidden_size, width = (256, 128) if scaling == "block" else draw((80, 96), (176, 32))
    shared_width = draw(0, 256 if scaling == "block" else 48)
    shared_scaling = draw(scaling, None) if shared_width else None
    layout = ExpertLayout(
        6,
        width,
        run_length=draw(width, 32),
        is_up_first=draw(False, True),
        activation="silu" if shared_width else draw("silu", "gelu", "gelu_tanh"),
        scaling=scaling,
        shared_width=shared_width,
        shared_scaling=shared_scaling,
        has_shared_gate=bool(shared_width) and draw(False, True),
        input_scaling=input_scaling,
        shared_input_scaling=shared_scaling and input_scaling,
        has_expert_scales=draw(True, False),
    )
    x, logits, weights = create_layer(dtype, num_tokens, hidden_size, layout, seed)
    residual = create_strided_rows(dtype, num_tokens, hidden_size) if draw(True, False) else None
    check_moe(x, logits, residual, draw(1.0, 0.22), Routing(2), layout, weights)


@pytest.mark.parametrize(("scaling", "input_scaling"), FP8_SCHEMES)
@pytest.mark.parametrize("num_tokens", [1, 5])
def test_fp8_experts_quantise_both_inputs(scaling, input_scaling, num_tokens):
    layout = ExpertLayout(3, 256, 256, scaling=scaling, input_scaling=input_scaling)
    layout = layout._replace(shared_width=128, shared_scaling=scaling, has_shared_gate=True)
    layout = layout._replace(shared_input_scaling=input_scaling)
    x, logits, weights = create_layer(torch.float16, num_tokens, 384, layout)
    x[1:2], x[2:3] = 0, torch.nan
    inputs, rows = (x, logits, None, 1.0, Routing(2)), ~x.isnan().any(1)
    with poison_allocations():
        actual = moe.moe_decode(*inputs, layout, weights, FAST_TILING)[rows].float()
    unquantised = layout._replace(input_scaling=None, shared_input_scaling=None)
    error, quantisation_error = (
        (actual - moe_decode.moe_decode(*inputs, variant, weights)[rows]).norm()
        for variant in (layout, unquantised)
    )
    assert error < min(0.2 * quantisation_error, 0.03 * actual.norm())


@pytest.mark.parametrize("input_scaling", [scheme[1] for scheme in FP8_SCHEMES])
def test_the_reference_quantises_as_vllm_does(input_scaling):
    torch.manual_seed(0)
    x = create_random(torch.float16, 5, 384) * torch.logspace(-2, 1, 384, device=DEVICE).half()
    x[1] = 0
    # The largest values saturate with this static scale.
    scale = torch.tensor([0.013], device=DEVICE) if input_scaling == "static" else None
    shapes = {"static": GroupShape.PER_TENSOR, "token": GroupShape.PER_TOKEN}
    shape, uses_ue8m0 = shapes.get(input_scaling, GroupShape(1, 128)), "ue8m0" in input_scaling
    with set_current_vllm_config(VllmConfig()):
        op = QuantFP8(scale is not None, shape, use_ue8m0=uses_ue8m0, compile_native=False)
    values, scales = (op.forward_native if INTERPRETED else op.forward_cuda)(x, scale)
    scales = torch.atleast_2d(scales)
    expected = values.float() * scales.repeat_interleave(384 // scales.shape[1], 1)
    actual = moe_decode.round_inputs(x, input_scaling, scale)
    # A value on a rounding boundary may round either way.
    torch.testing.assert_close(actual, expected, rtol=0.13, atol=1e-4)
    assert actual.isclose(expected, rtol=1e-5, atol=0).float().mean() > 0.995


@pytest.mark.skipif(INTERPRETED, reason="the interpreter would take minutes")
@pytest.mark.parametrize(("scaling", "input_scaling"), [(None, None), *FP8_SCHEMES[1:3]])
@pytest.mark.parametrize("num_tokens", [1, 16])
def test_a_full_size_layer_is_correct_and_deterministic(scaling, input_scaling, num_tokens):
    layout = ExpertLayout(128, 768, 768, scaling=scaling, input_scaling=input_scaling)
    x, logits, weights = create_layer(torch.bfloat16, num_tokens, 2048, layout)
    arguments = x, logits, x, 1.0, Routing(8), layout, weights
    check_moe(*arguments)
    first = moe.moe_decode(*arguments)
    assert all(moe.moe_decode(*arguments).equal(first) for _ in range(200))


@pytest.mark.parametrize("backend", sorted(ROW_ORDERS.keys() - {"VLLM_CUTLASS"}))
def test_the_row_orders_are_those_of_vllms_backends(backend):
    plain = ExpertLayout(3, 64, 64)
    x, logits, weights = create_layer(torch.float16, 2, 32, plain)
    config = SimpleNamespace(is_act_and_mul=True, activation=None)
    config.intermediate_size_per_partition = config.intermediate_size_per_partition_unpadded = 64
    gate_up, down = unquantized.convert_to_unquantized_kernel_format(
        unquantized.UnquantizedMoeBackend[backend], config, weights.gate_up, weights.down
    )
    run_length, is_up_first = ROW_ORDERS[backend]
    layout = ExpertLayout(3, 64, run_length or 64, is_up_first)
    converted = weights._replace(gate_up=gate_up, down=down)
    inputs = x, logits, None, 1.0, Routing(2)
    actual = moe.moe_decode(*inputs, layout, converted, FAST_TILING)
    assert_close(actual, moe_decode.moe_decode(*inputs, plain, weights))


@pytest.mark.parametrize("num_tokens", [1, 5])
def test_only_the_selected_experts_are_read(num_tokens):
    layout = ExpertLayout(12, 32, 32)
    x, logits, weights = create_layer(torch.float16, num_tokens, 48, layout)
    weights.is_padding[1::2] = True
    inputs = x, logits, None, 1.0, Routing(2), layout
    expected = moe_decode.moe_decode(*inputs, weights)
    is_selected, _ = moe_decode.route_tokens(logits[::2], None, Routing(2))
    weights.gate_up[~is_selected.any(0)] = weights.down[~is_selected.any(0)] = torch.nan
    assert_close(moe.moe_decode(*inputs, weights, FAST_TILING), expected)


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("routing", [Routing(3), Routing(3, "sigmoid", True, 2.5, 3, 2)], ids=str)
def test_non_finite_rows_do_not_affect_the_others(routing, is_marked):
    layout = ExpertLayout(6, 32, 32, shared_width=16, has_score_bias=routing.num_groups > 1)
    x, logits, weights = create_layer(torch.float16, 4, 48, layout)
    inputs = x, logits, None, 1.0, routing, layout, weights
    expected = moe_decode.moe_decode(*inputs)
    for row, value in enumerate([torch.nan, torch.inf, -torch.inf], 1):
        x[row], logits[row], weights.is_padding[row] = value, value, is_marked
    assert_close(moe.moe_decode(*inputs, FAST_TILING)[0], expected[0])


@pytest.mark.parametrize("num_tokens", [1, 3])
def test_a_batch_of_padding_returns_the_residual(num_tokens):
    layout = ExpertLayout(4, 32, 32)
    x, logits, weights = create_layer(torch.float16, num_tokens, 48, layout)
    weights.is_padding.fill_(True)
    with poison_allocations():
        assert moe.moe_decode(x, logits, x, 1.0, Routing(2), layout, weights, FAST_TILING).equal(x)


@pytest.mark.slow
@few_examples
@given(st.data(), st.sampled_from([(None, None), *FP8_SCHEMES]), token_counts)
def test_each_tiling_that_tune_tries_matches_the_reference(data, scheme, num_tokens):
    layout = ExpertLayout(3, 128, 128, scaling=scheme[0], input_scaling=scheme[1])
    tilings = moe_tilings.list_tilings(num_tokens == 1, 128, layout, query_device())
    x, logits, weights = create_layer(torch.float16, num_tokens, 128, layout)
    tiling = tuple(data.draw(st.sampled_from(tilings)))
    check_moe(x, logits, x, 1.0, Routing(2), layout, weights, tiling=tiling)


def test_too_many_tokens_are_rejected():
    layout = ExpertLayout(4, 32, 32)
    x, logits, weights = create_layer(torch.float16, 17, 48, layout)
    with pytest.raises(ValueError, match="num_tokens=17"):
        moe.moe_decode(x, logits, None, 1.0, Routing(2), layout, weights)


@triton.jit
def _store_routing(inputs, masks, weights, num_tokens, ROUTING: tl.constexpr, COUNT: tl.constexpr):
    expert, mask, values = moe_routing.route_tokens(
        inputs[0], inputs[1], inputs[2], num_tokens, ROUTING, COUNT, 16
    )
    tl.store(masks + expert, mask, mask != 0)
    token = tl.arange(0, 16)[:, None]
    tl.store(weights + token * COUNT + expert[None, :], values, values != 0)


def route_in_kernel(logits, bias, routing):
    """Return the result of `moe_decode.route_tokens`, as the kernels compute it."""
    (num_tokens, count), weights = logits.shape, torch.zeros_like(logits)
    masks, is_padding = logits.new_zeros(count).int(), logits.new_zeros(num_tokens).bool()
    _store_routing[(1,)]((logits, bias, is_padding), masks, weights, num_tokens, routing, count)
    return (masks >> torch.arange(num_tokens, device=DEVICE)[:, None] & 1).bool(), weights


def route_in_vllm(logits, bias, routing):
    """Return the same result from vLLM's router on a GPU, or else from its routing in torch."""
    groups = {"num_expert_group": routing.num_groups, "topk_group": routing.top_groups}
    options = groups | {"renormalize": routing.renormalize, "scoring_func": routing.scoring}
    options |= {"routed_scaling_factor": routing.scale, "e_score_correction_bias": bias}
    with torch.compiler.set_stance("force_eager"):
        if INTERPRETED:
            weights, indices = grouped_topk(logits, logits, routing.top_k, **options)
        else:
            is_grouped = routing.num_groups > 1 or (bias is None and routing.scale != 1)
            router = create_fused_moe_router(
                routing.top_k, logits.shape[1], use_grouped_topk=is_grouped, **options
            )
            weights, indices = router.select_experts(logits, logits)
    zeros, indices = torch.zeros_like(logits), indices.long()
    return zeros.scatter(1, indices, 1.0).bool(), zeros.scatter(1, indices, weights)


@st.composite
def draw_routing(draw):
    """Return a number of experts and a `Routing` for them."""
    # The experts, the groups and the selected groups.
    shapes = [(8, 1, 1), (60, 1, 1), (128, 1, 1), (12, 3, 1), (160, 8, 3), (256, 8, 4)]
    count, *groups = draw(st.sampled_from(shapes))
    top_k = draw(st.integers(1, min(8, count // groups[0] * groups[1])))
    scoring, scale = (
        draw(st.sampled_from(["softmax", "sigmoid"])),
        draw(st.sampled_from([1.0, 2.5])),
    )
    return count, Routing(top_k, scoring, draw(st.booleans()), scale, *groups)


@settings(max_examples=20)
@given(draw_routing(), token_counts, st.booleans(), seeds)
def test_routing_matches_vllms(shape, num_tokens, has_bias, seed):
    torch.manual_seed(seed)
    count, routing = shape
    logits = create_random(torch.float32, num_tokens, count, scale=2)
    bias = create_random(torch.float32, count, scale=0.3) if has_bias else None
    expected = route_in_vllm(logits, bias, routing)
    for route in route_in_kernel, moe_decode.route_tokens:
        torch.testing.assert_close(route(logits, bias, routing), expected, rtol=1e-4, atol=1e-6)


@settings(max_examples=10)
@given(draw_routing(), st.booleans(), seeds)
def test_ties_and_nan_select_the_lowest_indices(shape, has_bias, seed):
    torch.manual_seed(seed)
    count, routing = shape
    logits = torch.randint(-1, 2, (5, count), device=DEVICE).float()
    logits[0], logits[1] = 0.5, torch.nan
    bias = torch.full((count,), -2.0, device=DEVICE) if has_bias else None
    is_selected, weights = actual = route_in_kernel(logits, bias, routing)
    assert is_selected[:2, : routing.top_k].all() and not weights[1].any()
    assert (is_selected.sum(1) == routing.top_k).all()
    torch.testing.assert_close(actual, moe_decode.route_tokens(logits, bias, routing))
    # Only vLLM's kernels for ungrouped routing define the order of ties.
    if not INTERPRETED and routing.num_groups == routing.scale == 1:
        rows = [0, 2, 3, 4]
        assert is_selected[rows].equal(route_in_vllm(logits[rows], bias, routing)[0])


@pytest.mark.parametrize(
    ("dtype", "error", "is_accepted"),
    [(torch.float16, 0, True), (torch.bfloat16, 0, True), (torch.float16, 0.01, False)],
)
def test_the_self_check_has_the_tolerance_of_the_dtype(dtype, error, is_accepted):
    def run_kernel(*arguments):
        return moe.moe_decode(*arguments, FAST_TILING) * (1 + error)

    kernel = Kernel(run_kernel, (3,), check_tokens=(3,))
    kernels = KernelSet(DEVICE, {moe_decode.MOE_DECODE: kernel}, frozenset())
    (failure,) = check_every_kernel(kernels, dtype, torch.device(DEVICE)).values()
    assert (failure is None) == is_accepted, failure
