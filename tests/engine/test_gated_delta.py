"""Gated DeltaNet hybrids through real vLLM: their outputs, launches, weights and limits."""

from functools import partial

import pytest

from tests.engine.steps import updates
from tests.engine.test_weights import assert_update_is_served
from tests.support import vision
from tests.support.engines import (
    assert_greedy_decoding,
    assert_serves_after_reload,
    assert_serves_correctly,
    create_prompts,
    get_disabled_ops,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.gated_delta import HYBRID_SHAPES
from tests.support.image_hybrid import save_image_hybrid
from tests.support.marks import cpu_only
from tests.support.traffic import CAPTURE_SIZES
from vllm_plugin.devices.cpu import gated_kernels
from vllm_plugin.ops import ATTENTION_OP
from vllm_plugin.patches.start_errors import UnsupportedError

FAMILY = "qwen3_5_text"
SHAPE = HYBRID_SHAPES[FAMILY] | {"num_hidden_layers": 3}
SHAPE |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}


class TestQwen35:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        """Yield an engine that takes a prompt of 70 tokens in two chunks."""
        options = {"max_num_batched_tokens": 48, "compilation_config": dict(CAPTURE_SIZES)}
        with open_engine(model(FAMILY, **SHAPE), enable_prefix_caching=False, **options) as llm:
            yield llm

    def test_logprobs_match_transformers(self, llm):
        assert_serves_correctly(llm)

    def test_a_gated_delta_layer_takes_five_launches(self, llm):
        small = get_report(llm)["ranges"][0]
        expected = {"norm_linear": 3, "gated_linear": 3, "linear_add": 6, "sigmoid_mul": 1}
        assert small["matches"].items() >= (expected | {"qk_norm_rope_kv_write": 1}).items()
        assert len(small["layer"]["after"]) == 5

    def test_a_replaced_projection_reaches_the_merged_weight(self, llm):
        name = "model.layers.0.linear_attn.in_proj_ba.weight"
        update = partial(updates.negate_into_new_storage, name=name)
        assert_update_is_served(llm, lambda: llm.apply_model(update), name)

    def test_reloaded_weights_reach_the_merged_weight(self, llm, model):
        assert_serves_after_reload(llm, model(FAMILY, seed=1, **SHAPE))


@pytest.mark.slow
def test_images_and_text_match_transformers(tmp_path):
    with open_engine(save_image_hybrid(tmp_path), **vision.OPTIONS) as llm:
        vision.assert_serves_images(llm, 5e-3)
        assert get_report(llm)["ranges"][0]["matches"]["qk_norm_rope_kv_write"] == 1


@pytest.mark.slow
def test_piecewise_graphs_split_at_the_layer_whatever_the_settings(model):
    settings = {"cudagraph_mode": "PIECEWISE", "splitting_ops": [ATTENTION_OP]}
    with open_engine(model(FAMILY, **SHAPE), compilation_config=settings) as llm:
        assert_serves_correctly(llm)


@cpu_only
@pytest.mark.slow
@pytest.mark.parametrize("max_num_seqs", [1, 200])
def test_the_default_cache_fits_a_long_request_and_all_states(model, monkeypatch, max_num_seqs):
    monkeypatch.setattr("vllm_plugin.devices.cpu.worker.DEFAULT_KV_BYTES", 0)
    options = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": None}
    options["max_num_seqs"] = max_num_seqs
    with open_engine(model(FAMILY, **HYBRID_SHAPES[FAMILY]), **options) as llm:
        assert_greedy_decoding(llm, create_prompts(381), 3)


@cpu_only
@pytest.mark.slow
def test_a_wrong_kernel_is_replaced_by_the_reference(model, monkeypatch, log):
    def forget_conv_state(qkvz, ba, weights, states, *rest, correct=gated_kernels.gated_delta):
        correct(qkvz, ba, weights, states._replace(conv_state=states.conv_state.clone()), *rest)

    monkeypatch.setattr(gated_kernels, "gated_delta", forget_conv_state)
    with open_engine(model(FAMILY, **SHAPE)) as llm:
        assert get_worker(llm).session.self_check.disabled.keys() == {"gated_delta"}
        assert "gated_delta" in get_disabled_ops(log)
        assert_serves_correctly(llm)


@cpu_only
@pytest.mark.slow
def test_an_unsupported_variant_is_rejected_by_name(model):
    directory = model(FAMILY, **SHAPE, output_gate_type="sigmoid")
    with pytest.raises(UnsupportedError, match="output_gate_type=sigmoid"), open_engine(directory):
        pass
