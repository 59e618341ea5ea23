"""How the CPU platform adapts and restricts the compilation settings."""

import pytest
import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul

from tests.support.architectures import SHAPES
from tests.support.features import expect_rejection
from tests.support.marks import cpu_only

pytestmark = cpu_only


def test_vllms_own_compile_calls_do_not_reach_inductor(configure, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with set_current_vllm_config(configure()):
        activation = SiluAndMul()
    x = torch.randn(3, 8)
    torch.testing.assert_close(activation(x), torch.nn.functional.silu(x[:, :4]) * x[:, 4:])
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    ("compilation", "error_pattern", "codes"),
    [
        ({"pass_config": {"fuse_norm_quant": True}}, "pass_config.fuse_norm_quant", []),
        ({"pass_config": {"fuse_rope_kvcache_cat_mla": True}}, "fuse_rope_kvcache_cat_mla", []),
        ({"backend": "inductor", "cudagraph_mode": "FULL"}, "cudagraph_mode.*'inductor'", []),
        ({"use_inductor_graph_partition": True}, "use_inductor_graph_partition", []),
        ({"cudagraph_mm_encoder": True}, "-cc.cudagraph_mm_encoder", ["cudagraph_mm_encoder"]),
    ],
)
def test_the_cpu_rejects_compilation_settings_that_need_cuda(
    configure, compilation, error_pattern, codes
):
    with expect_rejection(*codes, match=error_pattern):
        configure(compilation)


def test_the_cpu_captures_an_uncompiled_model_only_on_request(configure):
    def get_graph_mode(**settings):
        return configure({"mode": 0, **settings}).compilation_config.cudagraph_mode

    assert get_graph_mode() == CUDAGraphMode.NONE
    assert get_graph_mode(cudagraph_mode="FULL_DECODE_ONLY") == CUDAGraphMode.FULL_DECODE_ONLY


def test_gpt_oss_has_the_cpus_capture_sizes(configure, model):
    configs = configure(model_directory=model("gpt_oss", **SHAPES["gpt_oss"])), configure()
    actual, expected = (config.compilation_config.cudagraph_capture_sizes for config in configs)
    assert actual == expected
