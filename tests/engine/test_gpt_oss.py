"""gpt-oss matches Transformers, from an MXFP4 checkpoint and from an unquantised one."""

import pytest
import torch
from safetensors.torch import load_file

from tests.engine.steps.test_random_traffic import serve_traffic
from tests.support.engines import (
    compute_logprob_errors,
    create_prompts,
    get_build_counts,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.gpt_oss import ALL_EXPERTS, WEIGHTS_FILE, assert_serves_gpt_oss, save_gpt_oss
from tests.support.marks import cpu_only
from tests.support.traffic import save_tokenizer

pytestmark = cpu_only
SHAPE = ALL_EXPERTS | {"num_hidden_layers": 2}
# The prompts take several chunks.
OPTIONS = {"dtype": "bfloat16", "max_num_batched_tokens": 48, "block_size": 16}
BFLOAT16_TOLERANCE = 0.2


def assert_experts_equal(llm, directory):
    """Assert that the last layer's expert weights are exactly those saved in `directory`."""
    experts = get_worker(llm).get_model().model.layers[1].mlp.experts.routed_experts
    saved = load_file(f"{directory}/{WEIGHTS_FILE}")
    for name, actual in ("gate_up", experts.w13_weight), ("down", experts.w2_weight):
        assert torch.equal(actual.float(), saved[f"model.layers.1.mlp.experts.{name}_proj"].mT)


def test_mxfp4_experts_are_dequantised_exactly_at_each_load(tmp_path):
    quantized, reference = save_gpt_oss(tmp_path / "first", **SHAPE)
    with open_engine(quantized, **OPTIONS) as llm:
        assert_experts_equal(llm, reference)
        assert_serves_gpt_oss(llm, reference, BFLOAT16_TOLERANCE)
        report = get_report(llm)
        # vLLM's float32 cos_sin_cache is read as it is, so no op is left for Inductor.
        assert report["ranges"][0]["matches"]["rope_kv_write"] == 2
        assert "inductor" not in report["seconds"]

        quantized, reference = save_gpt_oss(tmp_path / "second", seed=1, **SHAPE)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": quantized})
        llm.reset_prefix_cache()
        assert_experts_equal(llm, reference)
        assert_serves_gpt_oss(llm, reference, BFLOAT16_TOLERANCE)


@pytest.mark.slow
def test_a_warm_start_from_mxfp4_builds_nothing(tmp_path):
    quantized, reference = save_gpt_oss(tmp_path, **SHAPE)
    with open_engine(quantized, **OPTIONS):
        pass
    with open_engine(quantized, **OPTIONS) as llm:
        assert get_build_counts(get_report(llm)) == (0, 0)
        assert_serves_gpt_oss(llm, reference, BFLOAT16_TOLERANCE)


@pytest.mark.slow
def test_tensor_parallel_ranks_get_whole_mxfp4_blocks(tmp_path):
    # One rank has two of the intermediate dimension's three blocks, and the other has one.
    quantized, reference = save_gpt_oss(tmp_path, **SHAPE)
    with open_engine(quantized, tensor_parallel_size=2, **OPTIONS) as llm:
        errors = compute_logprob_errors(llm, create_prompts(20, 3), reference=reference)
    assert errors.max() < BFLOAT16_TOLERANCE


@pytest.mark.slow
def test_float32_matches_transformers_under_preemption_with_and_without_full_steps(tmp_path):
    _, directory = save_gpt_oss(tmp_path, num_hidden_layers=2)
    save_tokenizer(directory)
    with open_engine(directory, **OPTIONS | {"dtype": "float32"}) as llm:
        assert_serves_gpt_oss(llm, directory, 5e-3)
    seeds, options = range(12), {"num_gpu_blocks_override": 15}
    expected, *_ = serve_traffic(directory, seeds, {"whole_steps": False}, **options)
    actual, report, num_preemptions = serve_traffic(directory, seeds, {}, **options)
    assert actual == expected
    assert report["steps"]["whole"] > 0 and num_preemptions > 0
