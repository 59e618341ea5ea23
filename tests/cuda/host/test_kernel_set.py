"""Which kernels and tilings CUDA selects, and when it falls back, by GPU, model and setting."""

import re
from functools import partial

import pytest
import torch
from vllm.config import AttentionConfig, set_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import PlatformEnum, current_platform
from vllm.v1.attention.backends import flash_attn

from tests.support import gemma4
from tests.support.fake_gpu import FakeGpuDriver
from vllm_plugin.devices.cuda import fp8, kernel_set
from vllm_plugin.devices.cuda.kernel_set import create_kernel_set
from vllm_plugin.devices.cuda.kernels import tilings
from vllm_plugin.ops import fused
from vllm_plugin.ops.attention import Softmax

# The prefix of `declined` that docs/fusion.md documents.
FALLBACK_PREFIX = "vLLM's attention is kept"


@pytest.fixture(autouse=True)
def disable_support_check(monkeypatch):
    """Skip the feature check, since the CPU platform would reject these settings."""
    monkeypatch.setattr("vllm_plugin.devices.support.check_config_support", lambda *_: None)


@pytest.mark.parametrize(
    ("capability", "dtype", "endpoints"),
    [
        (80, "float16", tilings.TOKEN_ENDPOINTS),
        (90, "bfloat16", tilings.TOKEN_ENDPOINTS),
        (90, "float32", (1,)),
        (100, "bfloat16", tilings.TOKEN_ENDPOINTS),
    ],
)
def test_matmul_range_endpoints_depend_on_gpu_and_dtype(
    configure, monkeypatch, capability, dtype, endpoints
):
    FakeGpuDriver(capability).install(monkeypatch)
    assert (
        create_kernel_set(configure(dtype=dtype)).kernels[fused.LINEAR_ADD].range_endpoints
        == endpoints
    )


@pytest.mark.parametrize(("capability", "matmul_limit"), [(80, 16), (90, 16), (100, 1)])
def test_static_limits_depend_on_the_gpu(configure, monkeypatch, capability, matmul_limit):
    FakeGpuDriver(capability).install(monkeypatch)
    kernels = create_kernel_set(configure(dtype="bfloat16")).kernels
    assert kernels[fused.LINEAR_ADD].competitor.static_max_tokens == matmul_limit
    for kernel in kernels.values():
        # Otherwise a compile range would span the limit, and decline below it too.
        assert not kernel.competitor or kernel.competitor.static_max_tokens in kernel.boundaries


def test_the_kernel_set_has_the_configured_block_size(configure, gpu):
    assert create_kernel_set(configure(block_size=32)).block_size == 32


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({}, None),
        ({"attention_config": {"flash_attn_version": 2}}, "attention backend"),
        (
            {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
            "connector",
        ),
    ],
)
def test_an_unsupported_setting_disables_fused_attention(configure, gpu, options, feature):
    disabled_reason = (
        create_kernel_set(configure(**options)).kernels[fused.ROPE_ATTENTION].disabled_reason
    )
    if feature is None:
        assert disabled_reason is None
    else:
        assert disabled_reason.startswith(FALLBACK_PREFIX) and feature in disabled_reason


@pytest.mark.parametrize(
    ("backend", "version", "is_vllms_choice"),
    [("TRITON_ATTN", None, True), (None, 4, True), ("FLASHINFER", None, False), (None, 3, False)],
)
def test_the_backend_that_vllm_selects_for_gemma4_keeps_fused_attention(
    configure, gpu, model, backend, version, is_vllms_choice
):
    config = configure(model_directory=model("gemma4_text", **gemma4.DENSE))
    config.attention_config = AttentionConfig(backend=backend, flash_attn_version=version)
    kernel = create_kernel_set(config).kernels[fused.ROPE_ATTENTION]
    assert (kernel.disabled_reason is None) == is_vllms_choice
    assert ("Triton" in kernel.competitor.name) == (backend == "TRITON_ATTN")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, Softmax(0.5, 0, 0.0)),
        ({"per_layer_sliding_window": 7, "logits_soft_cap": 30}, Softmax(0.5, 7, 30.0)),
        ({"alibi_slopes": [0.5, 0.25]}, f"{FALLBACK_PREFIX} for ALiBi"),
        ({"sinks": torch.zeros(2)}, Softmax(0.5, 0, 0.0, has_sinks=True)),
        ({"sinks": torch.zeros(2).double()}, f"{FALLBACK_PREFIX} for sinks in another dtype"),
    ],
)
def test_a_layer_gives_its_softmax_or_an_unsupported_reason(
    configure, monkeypatch, options, expected
):
    monkeypatch.setattr(flash_attn, "flash_attn_supports_sinks", lambda: True, raising=False)

    class AttentionSubclass(Attention):
        pass

    config = configure()
    get_softmax = partial(kernel_set.get_softmax, config)
    with set_current_vllm_config(config):
        backend = {"attn_backend": flash_attn.FlashAttentionBackend}
        assert get_softmax(Attention(2, 64, 0.5, prefix="a", **backend, **options)) == expected
        assert re.match(
            f"{FALLBACK_PREFIX}.*FlashAttention",
            get_softmax(AttentionSubclass(2, 64, 0.5, prefix="b", **backend)),
        )


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (linear._POSSIBLE_FP8_KERNELS, [fp8.FlashInferFp8LinearKernel, fp8.CutlassFp8LinearKernel]),
        (
            linear._POSSIBLE_FP8_BLOCK_KERNELS,
            [fp8.FlashInferTrtllmFp8BlockLinearKernel, fp8.CutlassFp8BlockLinearKernel],
        ),
    ],
    ids=["channels", "blocks"],
)
def test_the_fp8_layer_replaces_vllms_while_a_model_loads(monkeypatch, table, expected):
    monkeypatch.setattr(current_platform, "_enum", PlatformEnum.CUDA)
    stock = list(table[PlatformEnum.CUDA])
    with fp8.override_fp8_kernels():
        overridden = table[PlatformEnum.CUDA]
        assert [kernel for kernel in overridden if kernel not in stock] == expected
        assert [kernel.__name__ for kernel in overridden] == [kernel.__name__ for kernel in stock]
    assert table[PlatformEnum.CUDA] == stock


@pytest.mark.parametrize(("capability", "has_fp8"), [(80, False), (90, True), (100, True)])
def test_fp8_ops_have_kernels_from_ada_on(configure, monkeypatch, capability, has_fp8):
    FakeGpuDriver(capability).install(monkeypatch)
    schemes = {op.quant_scheme for op in create_kernel_set(configure()).kernels}
    assert (fused.QuantScheme.FP8 in schemes) == has_fp8
