"""The MoE kernels compile for each GPU, without spills, to code that is safe to overlap."""

import re
from unittest.mock import patch

import pytest
import torch
from triton.runtime import JITFunction

from tests.cuda.host.ptx import find_early_accesses
from tests.cuda.host.test_compiles import assert_fits_device
from tests.support.architectures import SHAPES
from tests.support.fake_gpu import GPU_PROPERTIES, FakeGpuDriver
from vllm_plugin.devices.cuda.kernel_set import MIN_FP8_CAPABILITY, create_kernel_set
from vllm_plugin.devices.cuda.kernels import moe, moe_routing, moe_tilings
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.devices.cuda.moe import create_autotune_context
from vllm_plugin.ops import fused
from vllm_plugin.ops.moe_decode import create_expert_weights
from vllm_plugin.ops.moe_layer import ExpertLayout, Routing

GROUPED = Routing(8, "sigmoid", True, 2.5, 8, 4)
SHARED_FP8 = {"scaling": "block", "shared_scaling": "block", "has_score_bias": True}
SHARED_FP8 |= {"input_scaling": "group_ue8m0", "shared_input_scaling": "group"}
SHARED_TOKEN_FP8 = {"scaling": "channel", "input_scaling": "token"}
SHARED_TOKEN_FP8 |= {"shared_scaling": "channel", "shared_input_scaling": "token"}
# The hidden size, the router's dtype if it is not the model's, the routing and the layout.
LAYERS = {
    "Qwen3-30B-A3B": (2048, None, Routing(8), ExpertLayout(128, 768, 32, is_up_first=True)),
    "grouped, block FP8": (
        7168,
        torch.float32,
        GROUPED,
        ExpertLayout(256, 2048, 2048, shared_width=2048, **SHARED_FP8),
    ),
    "Mixtral, FP8": (
        4096,
        None,
        Routing(2),
        ExpertLayout(8, 14336, 14336, scaling="tensor", input_scaling="static"),
    ),
    "GLM-4.5-Air, FP8": (
        4096,
        torch.float32,
        Routing(8, "sigmoid"),
        ExpertLayout(128, 1408, 1408, shared_width=1408, **SHARED_TOKEN_FP8),
    ),
    "Qwen2-MoE": (
        2048,
        None,
        Routing(4, renormalize=False),
        ExpertLayout(60, 1408, 1408, shared_width=5632, has_shared_gate=True),
    ),
    "Gemma 4 26B": (
        2816,
        None,
        Routing(8),
        ExpertLayout(128, 704, 704, activation="gelu_tanh", has_expert_scales=True),
    ),
    "512 experts": (2048, None, Routing(10), ExpertLayout(512, 512, 512)),
}
DEFAULT_CASE = 90, "Qwen3-30B-A3B"


def run_layer(name, num_tokens, dtype=torch.bfloat16, tiling=None):
    """Call both wrappers at the shapes of `LAYERS[name]`, with placeholders for the weights."""
    hidden_size, router_dtype, routing, layout = LAYERS[name]
    x = torch.empty(num_tokens, hidden_size, dtype=dtype)
    small = layout._replace(
        num_experts=1, expert_width=128, shared_width=min(layout.shared_width, 128)
    )
    weights = create_expert_weights(x[:, :128], small, torch.Generator())
    router = x.to(router_dtype or dtype)
    normed, logits = moe_routing.moe_router(
        x, x[0], 1e-6, router, layout.num_experts, router.dtype, router.dtype
    )
    moe.moe_decode(normed, logits, x, 1.0, routing, layout, weights, tiling)


@pytest.fixture
def compiled(monkeypatch):
    """Make each launch only compile, and yield the list of the compiled kernels."""
    kernels, run = [], JITFunction.run

    def compile_without_launch(kernel, *args, warmup, **kwargs):
        kernels.append(run(kernel, *args, warmup=True, **kwargs))

    with patch.object(JITFunction, "run", compile_without_launch):
        yield kernels


@pytest.mark.parametrize(
    ("capability", "name"),
    [
        pytest.param(*case, marks=[] if case == DEFAULT_CASE else pytest.mark.slow)
        for name, (*_, layout) in LAYERS.items()
        for capability in GPU_PROPERTIES
        if capability >= MIN_FP8_CAPABILITY or not layout.scaling
        for case in [(capability, name)]
    ],
)
def test_kernels_fit_the_device_and_are_safe_to_overlap(compiled, monkeypatch, capability, name):
    FakeGpuDriver(capability).install(monkeypatch)
    for num_tokens in 1, 5:
        run_layer(name, num_tokens, torch.float16 if capability == 89 else torch.bfloat16)
    names = ["_router_kernel", "_gate_up_kernel", "_down_kernel"]
    assert [kernel.name for kernel in compiled] == 2 * names
    for kernel in compiled:
        assert_fits_device(kernel, capability)
        # Per-token FP8 scales need an integer counter.
        atomics = re.findall(r"\b(?:atom|red)\.\S+", kernel.asm["ptx"])
        assert all(re.search(r"\.[us]32$", instruction) for instruction in atomics)
        if capability >= 90:
            # These are the router's weight and the norm's.
            early_loads = {"ld": {"operands[1]", "operands[2]"}}
            assert find_early_accesses(kernel) == (early_loads if kernel.name == names[0] else {})


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, 90])
def test_the_tilings_that_tune_tries_fit_shared_memory(compiled, monkeypatch, capability):
    FakeGpuDriver(capability).install(monkeypatch)
    hidden_size, *_, layout = LAYERS["Qwen3-30B-A3B"]
    shape = False, hidden_size, layout, query_device()
    tilings = moe_tilings.list_tilings(*shape)
    assert len(set(tilings)) == len(tilings) > 20
    assert moe_tilings.get_default_tiling(*shape) not in tilings
    for tiling in tilings:
        run_layer("Qwen3-30B-A3B", 5, tiling=tiling)
    assert max(kernel.metadata.shared for kernel in compiled) <= query_device().shared_bytes


def test_two_variants_serve_every_token_count(compiled, gpu):
    for num_tokens in range(1, 17):
        run_layer("Qwen3-30B-A3B", num_tokens)
    assert len(set(compiled)) == 1 + 2 + 2


@pytest.mark.parametrize(
    ("options", "feature"),
    [({"dtype": "float32"}, "float32"), ({"enable_return_routed_experts": True}, "auxiliary")],
)
def test_a_setting_can_keep_vllms_kernels(model, configure, gpu, options, feature):
    directory = model("qwen3_moe", **SHAPES["qwen3_moe"])
    config = configure(model_directory=directory, **{"dtype": "bfloat16"} | options)
    assert feature in create_kernel_set(config).kernels[fused.MOE_DECODE].disabled_reason


@pytest.mark.parametrize(
    ("backend_name", "is_enabled", "expected_buckets"),
    [
        ("FLASHINFER_CUTLASS", True, (2,)),
        ("FLASHINFER_CUTLASS", False, None),
        ("TRITON", True, None),
    ],
)
def test_flashinfer_is_autotuned_before_it_is_timed(
    configure, gpu, backend_name, is_enabled, expected_buckets
):
    tuner, config = pytest.importorskip("flashinfer.autotuner").AutoTuner.get(), configure()
    config.kernel_config.enable_flashinfer_autotune = is_enabled
    with create_autotune_context(config, backend_name, 2):
        assert tuner.is_tuning_mode == bool(expected_buckets)
        assert tuner._override_tuning_buckets == expected_buckets
