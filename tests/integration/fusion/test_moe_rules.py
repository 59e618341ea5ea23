"""The MoE rules on vLLM's real layers: each preserves the results, or declines with a reason."""

from dataclasses import replace
from functools import reduce
from itertools import count
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import linear
from vllm import _custom_ops, distributed
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.kernels.linear.fp8 import cutlass
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedScaleMode
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.platforms import current_platform
from vllm.utils import deep_gemm
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.support.architectures import SHAPES
from tests.support.graphs import assert_tensors_close, fuse_function, get_cpu_kernels
from tests.support.marks import cpu_only
from tests.support.w8a8 import create_quantization_config
from vllm_plugin.devices.cpu.moe import CpuMoEMethod
from vllm_plugin.ops import fp8, fused, moe_layer
from vllm_plugin.ops.kernel_set import Kernel
from vllm_plugin.patches.gc_freeze import keep_imports_frozen

pytestmark = cpu_only

WIDTH, NUM_EXPERTS, DTYPE = 32, 8, torch.float16
GROUPED = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
GROUPED |= {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5}
LAYER_INDICES = count()


@pytest.fixture(scope="module")
def config(model, tmp_path_factory):
    """Yield the current config of a process in which MoE layers can be constructed and run."""
    directory = model("qwen3_moe", **SHAPES["qwen3_moe"])
    config = VllmConfig(ModelConfig(directory, dtype=DTYPE, skip_tokenizer_init=True))
    CpuMoEMethod.register_override()
    # The CPU's MoE method leaves the weights as they are.
    with set_current_vllm_config(config), patch.dict(moe_layer.ROW_ORDERS, OOT=(0, False)):
        store = f"file://{tmp_path_factory.mktemp('gloo')}/store"
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        yield config
    with keep_imports_frozen():
        distributed.cleanup_dist_env_and_memory()


def create_layer(has_gate=True, has_shared=False, **options):
    """Return an MoE layer with random weights. Without `has_gate`, its caller computes logits."""
    torch.manual_seed(0)
    with set_default_torch_dtype(DTYPE):
        if has_gate:
            options["gate"] = ReplicatedLinear(WIDTH, NUM_EXPERTS, bias=False)
        if has_shared:
            gate = ReplicatedLinear(WIDTH, 1, bias=False)
            options["shared_experts"] = Qwen3MoeMLP(WIDTH, 48, "silu", expert_gate=gate)
        prefix = f"layers.{next(LAYER_INDICES)}.experts"
        layer = FusedMoEFactory(NUM_EXPERTS, 2, WIDTH, 16, prefix=prefix, **options)
    for weight in layer.parameters():
        weight.data.normal_(std=0.3)
    return layer.requires_grad_(False)


def fuse_block(config, layer, block):
    """Fuse `block(layer, x, norm_weight, router_weight)`, and check that its results are kept."""
    arguments = [
        torch.randn(shape).to(DTYPE) for shape in ((5, WIDTH), WIDTH, (NUM_EXPERTS, WIDTH))
    ]
    table = {op: Kernel(op.reference) for op in (fused.MOE_ROUTER, fused.MOE_DECODE)}
    options = {"kernels": replace(get_cpu_kernels(), kernels=table)}
    options["layers"] = config.compilation_config.static_forward_context
    with set_forward_context(None, config), torch.no_grad():
        result = fuse_function(lambda *x: block(layer, *x), arguments, {0: 0}, **options)
        with torch.compiler.set_stance("force_eager"):
            assert_tensors_close(result.run(), result.run_unfused())
    return result


def normalize(x, weight):
    """Return vLLM's RMSNorm of `x`."""
    return torch.ops.vllm_ir.rms_norm.default(x, weight, 0.05, None)


def run_with_own_router(layer, x, norm_weight, _):
    return x + layer(hidden := normalize(x, norm_weight), hidden)


def run_without_residual(layer, x, norm_weight, _):
    return layer(hidden := normalize(x, norm_weight), hidden).tanh()


def run_with_factor(layer, x, norm_weight, router_weight):
    return x + layer(hidden := normalize(x, norm_weight), linear(hidden, router_weight)) * 0.22


def run_with_unfused_logits(layer, x, norm_weight, router_weight):
    return x + layer(hidden := normalize(x, norm_weight), linear(hidden, router_weight).float() * 2)


def run_and_return_norm(layer, x, norm_weight, _):
    return x + layer(hidden := normalize(x, norm_weight), hidden), hidden


def run_and_return_output(layer, x, norm_weight, _):
    output = layer(hidden := normalize(x, norm_weight), hidden)
    return x + output, output


def run_and_overwrite_input(layer, x, norm_weight, _):
    output = layer(hidden := normalize(x, norm_weight), hidden)
    return x.mul_(2) + output


SCALED_OUTPUT = GROUPED | {"routed_scale_mode": RoutedScaleMode.OUTPUT, "has_shared": True}


@pytest.mark.parametrize(
    ("block", "options", "rule", "fuses_norm"),
    [
        (run_with_own_router, {"renormalize": False, "has_shared": True}, "moe_add", True),
        (run_with_factor, {"has_gate": False, "activation": "gelu"}, "moe_add", True),
        (run_without_residual, {}, "moe", True),
        (run_with_unfused_logits, SCALED_OUTPUT | {"has_gate": False}, "moe_add", False),
        (run_and_return_norm, {}, "moe_add", False),
        (run_and_return_output, {}, "moe", True),
        (run_and_overwrite_input, {}, "moe_add", False),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_block_is_fused_as_far_as_is_safe(config, block, options, rule, fuses_norm):
    result = fuse_block(config, create_layer(**options), block)
    assert result.matches == {rule: 1}
    assert "moe_forward" not in result.module.code
    assert ("vllm_ir.rms_norm" not in result.module.code) == fuses_norm


def route_in_reverse(hidden_states, gating_output, topk, renormalize):
    """Select the experts with the lowest logits."""
    weights, indices = (-gating_output).softmax(-1).topk(topk)
    return weights, indices.int()


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"custom_routing_function": route_in_reverse}, "CustomRoutingRouter"), (GROUPED, "16 bits")],
)
def test_other_routing_is_declined(config, options, reason):
    result = fuse_block(config, create_layer(**options), run_with_own_router)
    assert not result.matches and reason in result.declined["moe_add"]


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("moe_config.has_bias", True, "biases"),
        ("moe_config.moe_backend", "triton", "backend that the settings choose"),
        ("moe_config.moe_parallel_config.ep_size", 2, "parallelism"),
        ("moe_config.moe_parallel_config.dp_size", 2, "parallelism"),
        ("moe_config.activation", MoEActivation.SWIGLUOAI, "swigluoai"),
        ("moe_config.intermediate_size", 8, "padded"),
        ("routed_experts.swiglu_limit", 7.0, "SwiGLU"),
        ("routed_experts.apply_router_weight_on_input", True, "weights on the input"),
        ("routed_experts.w2_weight.data", torch.ones(NUM_EXPERTS, 16, WIDTH).mT, "repacked"),
        ("routed_experts.w2_weight.data", torch.ones(NUM_EXPERTS, WIDTH, 16), "float32 weights"),
        ("router.eplb_state", object(), "load balancing"),
        ("router.scoring_func", "sqrtsoftplus", "sqrtsoftplus"),
        ("gate.bias", torch.nn.Parameter(torch.ones(NUM_EXPERTS)), "biased router"),
        ("_shared_experts._layer", torch.nn.Linear(WIDTH, WIDTH), "shared expert Linear"),
        ("_shared_experts._layer.act_fn", torch.nn.GELU(), "another activation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_layer_has_a_reason(config, path, value, reason):
    layer = create_layer(has_shared=True)
    assert isinstance(moe_layer.describe_moe_layer(layer), moe_layer.MoeInfo)
    *parents, name = path.split(".")
    setattr(reduce(getattr, parents, layer), name, value)
    assert reason in moe_layer.describe_moe_layer(layer)


@pytest.fixture
def create_fp8_layer(config, monkeypatch):
    """Return a function that creates an FP8 layer for vLLM's Triton experts and CUTLASS."""
    monkeypatch.setattr(type(current_platform), "supports_fp8", lambda *_: True)
    monkeypatch.setattr(TritonExperts, "_supports_current_device", lambda: True)
    # Loading requantises weights with an op that vLLM's CPU build lacks.
    monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", fp8.fp8_quantize)
    for table, kernel in (
        (linear_kernels._POSSIBLE_FP8_KERNELS, cutlass.CutlassFp8LinearKernel),
        (linear_kernels._POSSIBLE_FP8_BLOCK_KERNELS, cutlass.CutlassFp8BlockLinearKernel),
    ):
        monkeypatch.setattr(kernel, "is_supported", lambda *_: (True, None))
        monkeypatch.setitem(table, current_platform._enum, [kernel])

    def create_loaded_layer(quant_config):
        quant = {"quant_config": quant_config}
        with set_default_torch_dtype(DTYPE):
            shared = Qwen3MoeMLP(256, 128, "silu", prefix="shared_expert", **quant)
            prefix = f"layers.{next(LAYER_INDICES)}.experts"
            layer = FusedMoEFactory(2, 1, 256, 128, prefix=prefix, shared_experts=shared, **quant)
        for module in layer.routed_experts, shared.gate_up_proj, shared.down_proj:
            for weight in module.parameters():
                weight.data.fill_(1)
            module.quant_method.process_weights_after_loading(module)
        return layer

    return create_loaded_layer


@pytest.mark.parametrize(
    ("quant_config", "uses_ue8m0", "expected"),
    [
        (Fp8Config(activation_scheme="static"), True, ("static", "static")),
        (
            compressed_tensors.CompressedTensorsConfig.from_config(
                create_quantization_config(dtype=fp8.FP8_DTYPE)
            ),
            True,
            ("token", "token"),
        ),
        (Fp8Config(weight_block_size=[128, 128]), False, ("group", "group")),
        (Fp8Config(weight_block_size=[128, 128]), True, ("group_ue8m0", "group")),
    ],
)
def test_fp8_input_scaling_follows_vllms(create_fp8_layer, quant_config, uses_ue8m0, expected):
    layer = create_fp8_layer(quant_config)
    with patch.object(deep_gemm, "is_deep_gemm_e8m0_used", lambda: uses_ue8m0):
        layout = moe_layer.describe_moe_layer(layer).layout
    assert (layout.input_scaling, layout.shared_input_scaling) == expected


def test_a_dynamic_fp8_scale_over_the_batch_is_declined(create_fp8_layer):
    layer = create_fp8_layer(Fp8Config(activation_scheme="dynamic"))
    assert "over the whole batch" in moe_layer.describe_moe_layer(layer)
