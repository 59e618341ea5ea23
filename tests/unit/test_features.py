"""The feature table decides rejections, fallbacks and graphs from a config without weights.

`make test-npu` runs this module again on the NPU platform.
"""

import ast
import inspect
import pickle
from contextlib import nullcontext

import pytest
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from tests.support import REPOSITORY_ROOT
from tests.support.feature_table import CPU_RANKS_KEY, PAGE, TESTS, update_table
from tests.support.features import (
    DEPLOYMENTS,
    MLA_SHAPE,
    Deployment,
    create_vllm_config,
    expect_rejection,
)
from vllm_plugin import features
from vllm_plugin.config import BACKEND
from vllm_plugin.devices import support
from vllm_plugin.features.table import REPORT_KEYS, TABLE
from vllm_plugin.steps import eligibility

DEVICE_NAME = current_platform.device_name
MOE_SHAPE = {"num_local_experts": 4, "num_experts_per_tok": 2}
# CUDA serves these with vLLM's own kernels.
CPU_AND_NPU_DEPLOYMENTS = {
    "alibi": Deployment(family="bloom", rejected=["alibi"]),
    "gpt-oss": Deployment(family="gpt_oss", shape=MOE_SHAPE),
    "clamped swiglu": Deployment(
        family="mixtral", shape=MOE_SHAPE | {"swiglu_limit": 7.0}, rejected=["moe_clamped_swiglu"]
    ),
    "smaller values": Deployment(shape={"v_head_dim": 8}, rejected=["value_head_size"]),
    "llama 4": Deployment(family="llama4_text", shape=MOE_SHAPE, rejected=["moe_input_weights"]),
    "gemma 3": Deployment(family="gemma3"),
    "kv offloading": Deployment({"kv_offloading_size": 1}, rejected=["kv_offloading_size"]),
    "moe backend": Deployment({"moe_backend": "triton"}, rejected=["moe_backend"]),
    "two features": Deployment(
        {"moe_backend": "triton", "cpu_offload_gb": 1},
        rejected=["moe_backend", "weight_offloading"],
    ),
    "grouped routing": Deployment(family="glm4_moe"),
    "score correction": Deployment(family="ernie4_5_moe"),
    "other scores": Deployment(
        family="glm4_moe", shape={"scoring_func": "sqrtsoftplus"}, rejected=["moe_scoring"]
    ),
}
# For each deployment that the attention backend rejects: the value that the error must name.
ATTENTION_LIMITS = {
    "head_size=1024": Deployment(shape={"head_dim": 1024}),
    "FLASH_ATTN.*--attention-backend": Deployment({"attention_backend": "FLASH_ATTN"}),
    "TRITON_ATTN": Deployment(
        {"attention_config": {"backend_per_kind": {"full_attention": "TRITON_ATTN"}}}
    ),
    "non-causal": Deployment({"attention_config": {"use_non_causal": True}}),
}
NPU_ATTENTION_LIMITS = {
    "head_size=320": Deployment(family="deepseek_v3", shape=MLA_SHAPE | {"kv_lora_rank": 256}),
    "soft.cap": Deployment(family="gemma2"),
    "block_size=16.*--block-size": Deployment({"block_size": 16}),
    "64 query heads": Deployment(shape={"num_attention_heads": 192, "hidden_size": 192}),
}
without_cuda = pytest.mark.skipif(current_platform.is_cuda(), reason="tests/cuda covers CUDA")


@without_cuda
@pytest.mark.parametrize("name", DEPLOYMENTS | CPU_AND_NPU_DEPLOYMENTS)
def test_the_platform_rejects_exactly_the_expected_codes(name, tmp_path):
    deployment = (DEPLOYMENTS | CPU_AND_NPU_DEPLOYMENTS)[name]
    codes = deployment.get_rejected_codes(DEVICE_NAME)
    with expect_rejection(*codes) if codes else nullcontext():
        assert create_vllm_config(deployment, tmp_path).compilation_config.backend == BACKEND


@pytest.mark.skipif(DEVICE_NAME != "cpu", reason="one platform builds the configs for all devices")
@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_table_gives_the_outcome_of_each_device_and_graph(name, tmp_path, monkeypatch):
    monkeypatch.setattr(support, "check_config_support", lambda *_: None)
    deployment = DEPLOYMENTS[name]
    config = create_vllm_config(deployment, tmp_path)
    for variable, value in deployment.environment.items():
        monkeypatch.setenv(variable, value)

    fallback = features.find_cuda_fallback(config)
    assert (fallback and fallback.code) == deployment.cuda_fallback
    rejected = features.find_used(config, lambda support: support.npu is features.Status.REJECTED)
    assert {feature.code for feature in rejected} == deployment.get_rejected_codes("npu")
    assert eligibility.get_full_step_fallback_reason(config) == deployment.full_step_key
    if deployment.full_step_key:
        assert not eligibility.can_capture_mixed_batches(config)


@without_cuda
@pytest.mark.parametrize("error_pattern", ATTENTION_LIMITS | NPU_ATTENTION_LIMITS)
def test_attention_limits_are_checked_without_a_worker(error_pattern, tmp_path):
    is_rejected = error_pattern in ATTENTION_LIMITS or DEVICE_NAME == "npu"
    with expect_rejection(match=error_pattern) if is_rejected else nullcontext():
        create_vllm_config((ATTENTION_LIMITS | NPU_ATTENTION_LIMITS)[error_pattern], tmp_path)


@without_cuda
def test_sleep_mode_is_rejected_by_vllm(tmp_path):
    with pytest.raises(ValueError, match=r"[Ss]leep mode"):
        create_vllm_config(Deployment({"enable_sleep_mode": True}), tmp_path)


def test_the_error_names_each_remedy_and_survives_pickling(configure):
    config = configure()
    config.kernel_config.moe_backend = "triton"
    config.scheduler_config.max_num_seqs = 4097
    with pytest.raises(features.UnsupportedFeatureError) as raised:
        features.reject_unsupported(config, "npu")
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.codes == ["moe_backend", "max_num_seqs"]
    first, second = str(error).splitlines()
    assert "--moe-backend" in first and "--max-num-seqs" in second


def test_a_value_equal_to_its_limit_is_accepted(configure):
    config = configure()
    config.scheduler_config.max_num_seqs = 4096
    features.reject_unsupported(config, "npu")


def test_mixed_batch_graphs_replace_only_the_default_graph_mode(configure):
    assert eligibility.can_capture_mixed_batches(configure())
    explicit = configure({"cudagraph_mode": "FULL_AND_PIECEWISE"})
    assert not eligibility.can_capture_mixed_batches(explicit)


def test_every_predicate_accepts_a_config_without_a_model():
    assert features.find_used(VllmConfig(), lambda _: True) == []


def test_codes_are_unique_and_each_report_key_has_one():
    codes = [feature.code for group in TABLE.values() for feature in group]
    assert len(codes) == len(set(codes))
    assert REPORT_KEYS.keys() <= set(codes)


def test_the_documented_table_is_current():
    page = PAGE.read_text()
    assert page == update_table(page), "Run python -m tests.support.feature_table"


@pytest.mark.parametrize("code", TESTS)
def test_each_cell_names_an_existing_test(code):
    assert code in {feature.code for group in TABLE.values() for feature in group}
    assert TESTS[code].keys() <= {"cuda", "cpu", "npu", CPU_RANKS_KEY}
    for node_id in TESTS[code].values():
        path, name = node_id.split("::")
        statements = ast.parse((REPOSITORY_ROOT / path).read_text()).body
        assert name in {each.name for each in statements if isinstance(each, ast.FunctionDef)}


def test_no_group_of_the_table_replaces_another():
    """Of two equal `Support` keys, the dict would keep only the second one's features."""
    statements = ast.parse(inspect.getsource(features.table)).body
    (literal,) = [s.value for s in statements if ast.unparse(s).startswith("TABLE:")]
    assert len(literal.keys) == len(TABLE)
