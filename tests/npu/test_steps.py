"""The host calls and device launches of a decode step on the NPU, and the tokens it samples."""

from collections import Counter

import pytest
import torch
from vllm import SamplingParams

from tests.engine.steps import updates
from tests.npu.costs import (
    HEAD_SIZE,
    build_cost_tables,
    list_layer_launches,
    record_decode_steps,
)
from tests.npu.serving import (
    TOLERANCE,
    compute_workload_error,
    get_matches,
    needs_fake_cann,
    open_npu_engine,
)
from tests.support.broken_graphs import assert_serves_with_fallback_steps
from tests.support.engines import (
    FORCE_FALLBACK,
    GREEDY,
    assert_greedy_decoding,
    create_prompts,
    generate_completions,
    generate_tokens,
    get_build_counts,
    get_disabled_ops,
    get_report,
)
from tests.support.models import LAYERS, compute_reference_logprobs
from tests.support.w8a8 import save_w8a8
from vllm_plugin.devices.npu import runner
from vllm_plugin.devices.npu.runner import NpuModelRunner

MAX_LAYER_LAUNCHES, MAX_HOST_CALLS = 10, 8
SAMPLING_FEATURES = {
    "greedy": {"temperature": 0},
    "top-k and top-p": {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 3},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2},
    "token masks": {"logit_bias": {5: 2.0}, "allowed_token_ids": [5, 6, 7], "min_tokens": 9},
    "logprobs": {"logprobs": 3},
    "greedy with penalties and logprobs": {"temperature": 0, "presence_penalty": 1, "logprobs": 0},
}


def generate_variants(llm, prompt, *options):
    """Return 16 tokens after `prompt` for each of the sampling `options`, from one batch."""
    return generate_tokens(llm, [prompt] * len(options), 16, *options)


class TestSharedEngine:
    """Tests that share one engine, which shuts down before the module's other tests start."""

    @pytest.fixture(scope="class")
    def llm(self, model):
        """Yield a Qwen3 engine with piecewise and full graphs."""
        with open_npu_engine(model("qwen3")) as llm:
            yield llm

    @needs_fake_cann
    @pytest.mark.parametrize("num_requests", [1, 3, 17], ids=["padded", "full graph", "piecewise"])
    @pytest.mark.parametrize("feature", SAMPLING_FEATURES)
    def test_a_decode_step_needs_no_sync_and_no_ai_cpu(self, llm, feature, num_requests):
        # One prompt crosses into a new block, which is a write to the block table.
        steps = record_decode_steps(
            llm,
            create_prompts(125, *[4] * (num_requests - 1)),
            SAMPLING_FEATURES[feature],
            step_count=6,
        )
        assert [step.syncs for step in steps] == [[]] * 6
        assert [step.ai_cpu_launches for step in steps] == [[]] * 6
        assert all("graph replay" in step.host_calls for step in steps)
        if num_requests <= 8:  # The whole sampler is in the graph, and logprobs add one copy.
            has_logprobs = "logprobs" in SAMPLING_FEATURES[feature]
            assert len(steps[-1].host_calls) == MAX_HOST_CALLS + has_logprobs

    def test_a_padded_multi_step_batch_crosses_into_new_blocks(self, llm):
        before = get_report(llm)["steps"]
        assert_greedy_decoding(llm, create_prompts(120, 4, 110), 24, TOLERANCE)
        after = get_report(llm)["steps"]
        assert 23 == after["whole"] - before["whole"] > after["rounds"] - before["rounds"]

    @pytest.mark.parametrize(
        "options", [{}, {"temperature": 0.6}, {"top_k": 30}, {"top_p": 0.8}, {"min_p": 0.2}]
    )
    def test_full_steps_sample_the_same_tokens_as_fallback_steps(self, llm, options):
        (prompt,) = create_prompts(9)
        batch = [options | {"seed": 1}, {"temperature": 0}, options | {"seed": 2}]
        before = get_report(llm)["steps"]["whole"]
        actual = generate_variants(llm, prompt, *batch)
        assert actual == generate_variants(llm, prompt, *(each | FORCE_FALLBACK for each in batch))
        assert get_report(llm)["steps"]["whole"] - before == 15

    @pytest.mark.parametrize("options", [GREEDY, {"top_k": 30, "top_p": 0.9, "seed": 1}])
    def test_captured_penalties_and_logprobs_equal_those_of_fallback_steps(self, llm, options):
        penalized = options | SAMPLING_FEATURES["penalties"] | {"logit_bias": {5: 2.0}}
        prompts, batch = create_prompts(9, 3, 5), [penalized, options, GREEDY]
        before = get_report(llm)["steps"]["whole"]
        actual, expected = (
            generate_completions(llm, prompts, 8, *(each | logprobs for each in batch))
            for logprobs in ({"logprobs": 2}, FORCE_FALLBACK)
        )
        assert get_report(llm)["steps"]["whole"] - before == 7
        for completion, reference in zip(actual, expected, strict=True):
            assert completion.token_ids == reference.token_ids
            for entries, all_entries in zip(completion.logprobs, reference.logprobs, strict=True):
                assert len(entries) >= 2
                for token, entry in entries.items():
                    assert entry.logprob == pytest.approx(all_entries[token].logprob, abs=1e-4)

    def test_a_seeded_request_is_independent_of_its_batch(self, llm):
        (prompt,) = create_prompts(9)
        (unbatched,) = generate_variants(llm, prompt, {"seed": 1})
        (greedy,) = generate_variants(llm, prompt, {"temperature": 0})
        mixed = generate_variants(llm, prompt, {"seed": 2}, {"temperature": 0}, {"seed": 1})
        assert mixed[1:] == [greedy, unbatched]
        assert len({tuple(tokens) for tokens in mixed}) == 3

    def test_top_k_samples_from_the_top_k_of_transformers(self, llm):
        (prompt,) = create_prompts(9)
        (tokens,) = generate_variants(llm, prompt, {"top_k": 3, "seed": 0})
        logprobs = compute_reference_logprobs(llm.model_config.model, [*prompt, *tokens[:-1]])[-16:]
        sampled_logprobs = logprobs.gather(1, torch.tensor(tokens)[:, None])
        assert (sampled_logprobs >= logprobs.topk(3).values[:, 2:] - TOLERANCE).all()
        assert tokens != logprobs.argmax(1).tolist()

    def test_frequency_penalty_and_allowed_token_ids_are_applied(self, llm):
        (prompt,) = create_prompts(9)
        options = {"allowed_token_ids": [5, 6, 7, 8], "temperature": 0}
        unpenalized, penalized = generate_variants(
            llm, prompt, options, options | {"frequency_penalty": 2}
        )
        assert set(unpenalized) <= set(penalized) == {5, 6, 7, 8}
        assert max(map(penalized.count, penalized)) < max(map(unpenalized.count, unpenalized))
        assert get_report(llm)["built_after_ready"] == {}


def test_recapture_keeps_the_kv_cache_of_running_requests(model):
    # A dummy batch of 160 tokens writes into block 1, which the first request holds.
    settings = {"prefill_cudagraph_capture_token_sizes": [16, 160]}
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    with open_npu_engine(model("qwen3", num_hidden_layers=2), compilation_config=settings) as llm:

        def move_weights():
            torch.accelerator.synchronize()
            llm.apply_model(updates.move_every_tensor)

        actual = updates.generate_with_update(
            llm, create_prompts(30, 4), params, move_weights, after_steps=3
        )
        assert actual == updates.generate_with_update(
            llm, create_prompts(30, 4), params, lambda: None, 3
        )
        report = get_report(llm)
        assert (report["recaptures"], report["steps"]["whole"]) == (1, 2 * 39)
        llm.apply_model(updates.mask_logits)
        assert max(generate_tokens(llm, create_prompts(5), 8)[0]) < 16


def test_derived_int8_scales_follow_the_input_scale(model, tmp_path):
    directory, _ = save_w8a8(model("qwen3", num_hidden_layers=2), tmp_path, static=True)

    def scale_parameters(loaded_model, factors):
        for name, parameter in loaded_model.named_parameters():
            parameter.data.mul_(factors.get(name.rpartition(".")[2], 1))

    with open_npu_engine(directory, "full decode", enable_prefix_caching=False) as llm:

        def generate_greedily():
            return generate_tokens(llm, create_prompts(9), 12, {"temperature": 0})

        original = generate_greedily()
        # Four times the quantisation step, with every derived scale adjusted explicitly.
        factors = {"input_scale": 4, "inverse_input_scale": 1 / 4, "output_scale": 4}
        llm.apply_model(lambda loaded_model: scale_parameters(loaded_model, factors))
        expected = generate_greedily()
        assert expected != original
        llm.collective_rpc("reload_weights")
        assert generate_greedily() == original
        llm.apply_model(lambda loaded_model: scale_parameters(loaded_model, {"input_scale": 4}))
        assert generate_greedily() == expected
        assert get_report(llm)["recaptures"] == 0


def test_an_incorrect_full_step_graph_is_detected_at_start_up(model, monkeypatch, log):
    # Attention then takes the lengths of the first step in every step of a multi-step batch.
    monkeypatch.setattr(NpuModelRunner, "advance_host_metadata", lambda runner: None)
    with open_npu_engine(model("qwen3"), "full decode") as llm:
        assert_serves_with_fallback_steps(llm, log, TOLERANCE)


@needs_fake_cann
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_a_dense_decode_step_has_few_launches_and_host_calls(model, family):
    graphs = {"decode_cudagraph_capture_request_sizes": [8]}
    options = {"dtype": "bfloat16", "compilation_config": graphs}
    with open_npu_engine(model(family, head_dim=HEAD_SIZE), "full decode", **options) as llm:
        assert get_matches(get_report(llm))[0]["packed_rope_kv_write"] == LAYERS
        assert_greedy_decoding(llm, create_prompts(126, 4, 1), 6, 8 * TOLERANCE)
        (step,) = record_decode_steps(llm, create_prompts(*[9] * 8), GREEDY)
    assert len(list_layer_launches(step)) <= MAX_LAYER_LAUNCHES, list_layer_launches(step)
    assert len(step.host_calls) <= MAX_HOST_CALLS
    # Each attention call needs a task update. The two events time the step, and signal its end.
    expected = {"graph replay": 1, "task update": LAYERS, "async copy": 1, "event record": 2}
    assert Counter(step.host_calls) == expected


@pytest.mark.slow
@needs_fake_cann
def test_a_large_batch_with_penalties_takes_split_steps(model, monkeypatch):
    monkeypatch.setattr(runner, "MAX_PENALTY_GRAPH_REQUESTS", 2)
    options = SAMPLING_FEATURES["penalties"] | {"top_p": 0.9, "seed": 1, "logprobs": 1}
    with open_npu_engine(model("qwen3"), "full decode") as llm:
        for num_requests in 2, 3:
            prompts = create_prompts(*[4] * num_requests)
            before = get_report(llm)["steps"]["whole"]
            (step,) = record_decode_steps(llm, prompts, options)
            assert get_report(llm)["steps"]["whole"] - before == 4
            assert ("npu::npu_top_k_top_p" in step.host_calls) == (num_requests > 2)
            assert "npu::npu_top_k_top_p" in step.launches and not step.ai_cpu_launches


@pytest.mark.slow
@needs_fake_cann
def test_a_second_range_and_a_warm_start_with_the_packed_rope(model):
    directory = model("qwen3", head_dim=HEAD_SIZE, seed=5)
    for is_warm in False, True:
        with open_npu_engine(directory, max_num_batched_tokens=384) as llm:
            report = get_report(llm)
            assert (get_build_counts(report) == (0, 0)) == is_warm
            counts = [matches.get("packed_rope_kv_write") for matches in get_matches(report)]
            assert counts == [LAYERS, None]
            assert compute_workload_error(llm) < TOLERANCE
            assert get_report(llm)["built_after_ready"] == {}


@pytest.mark.slow
def test_a_failing_packed_rope_falls_back_to_the_separate_operators(model, monkeypatch, log):
    monkeypatch.delattr("torch_npu.npu_qkv_rms_norm_rope_cache")
    with open_npu_engine(model("qwen3", head_dim=HEAD_SIZE), "full decode") as llm:
        assert get_disabled_ops(log) == ["packed_rope_kv_write"]
        assert get_matches(get_report(llm))[0]["qk_norm_rope_kv_write"] == LAYERS
        assert compute_workload_error(llm) < TOLERANCE


@pytest.mark.slow
@needs_fake_cann
def test_the_documented_cost_tables_equal_the_measured_ones(tmp_path, pytestconfig):
    tables, text = (
        build_cost_tables(tmp_path),
        (pytestconfig.rootpath / "docs/ascend.md").read_text(),
    )
    assert all(table in text for table in tables), "\n\n".join(["Measured:", *tables])
