"""Vision models in the plugin's pipeline and in full steps, against Transformers."""

import base64
import io
import os
from unittest.mock import patch

import httpx
import pytest
import torch
from PIL import Image

from tests.support import vision
from tests.support.engines import (
    get_build_counts,
    get_report,
    get_scheduler,
    get_worker,
    open_engine,
)
from tests.support.servers import SERVER_ENV, fetch_compile_report
from tests.support.traffic import count_steps
from vllm_plugin.cli.bench.server import run_server
from vllm_plugin.steps.fallback import FallbackReason

TOLERANCE = 5e-3
LAYERS = 2
SHAPE = {"num_hidden_layers": LAYERS, "head_dim": 48}
# The first image of `create_mixed_prompts` does not fit the first step.
OPTIONS = vision.OPTIONS | {"max_num_batched_tokens": 18, "max_num_seqs": 4, "block_size": 16}
FAMILIES = [
    "qwen3_vl",
    *(pytest.param(f, marks=pytest.mark.slow) for f in ("qwen2_5_vl", "gemma3")),
]
PRETRAINED_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize("family", FAMILIES, scope="class")
class TestEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, family, tmp_path_factory):
        """Yield an engine for a small model of `family`."""
        directory = vision.save_vision_model(tmp_path_factory.mktemp(family), family, **SHAPE)
        with open_engine(directory, **OPTIONS) as llm:
            yield llm

    def test_full_steps_and_fallback_steps_match_transformers(self, llm):
        vision.assert_serves_images(llm, TOLERANCE)

    def test_preempted_and_cached_images_match_transformers(self, llm):
        vision.assert_resumes_images(llm, TOLERANCE)

    def test_an_image_token_in_a_decode_graph_does_not_affect_the_next_step(self, llm):
        """vLLM replays a decode graph for a prefill chunk of one token."""
        if llm.model_config.is_mm_prefix_lm:
            pytest.skip("bidirectional attention needs the whole image in one chunk")
        prompt = vision.create_image_prompt(llm, 3, (16, 16))
        with patch.object(get_scheduler(llm), "max_num_scheduled_tokens", 1):
            assert vision.compute_logprob_errors(llm, [prompt], 2)[1].max() < TOLERANCE

    def test_a_full_step_frees_evicted_encoder_outputs(self, llm):
        runner = get_worker(llm).model_runner
        runner.encoder_cache.encoder_outputs["evicted"] = torch.zeros(1)

        def add_evicted_hash(scheduled, *args, run=runner._run_full_steps):
            scheduled.free_encoder_mm_hashes = ["evicted"]
            return run(scheduled, *args)

        with patch.object(runner, "_run_full_steps", add_evicted_hash):
            llm.generate("w3 w4", vision.create_greedy_params(2), use_tqdm=False)
        assert "evicted" not in runner.encoder_cache.encoder_outputs

    def test_a_hook_on_the_embedding_runs_in_every_step(self, llm):
        embedding = get_worker(llm).get_model().get_language_model().model.embed_tokens
        calls = []
        with embedding.register_forward_hook(lambda *_: calls.append(1)), count_steps(llm) as steps:
            llm.generate("w3 w4", vision.create_greedy_params(4), use_tqdm=False)
        assert steps == {FallbackReason.CHANGED_CODE: 4} and len(calls) == 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "gemma3"])
def test_a_warm_start_builds_nothing(family, tmp_path):
    directory = vision.save_vision_model(tmp_path, family, **SHAPE)
    with open_engine(directory, **OPTIONS):
        pass
    with open_engine(directory, **OPTIONS) as llm:
        assert get_build_counts(get_report(llm)) == (0, 0)
        vision.assert_serves_images(llm, TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_language_model_alone_takes_full_steps(family, tmp_path):
    directory = vision.save_vision_model(tmp_path, family, **SHAPE)
    prompts = [{"prompt": " ".join(["w3 w20 w8"] * count)} for count in (9, 1, 2)]
    with open_engine(directory, language_model_only=True, **OPTIONS) as llm:
        assert get_report(llm)["ranges"][0]["matches"]["qk_norm_rope_kv_write"] == LAYERS
        assert vision.compute_logprob_errors(llm, prompts, 3)[1].max() < TOLERANCE
        with count_steps(llm) as steps:
            outputs = llm.generate(prompts, vision.create_greedy_params(6), use_tqdm=False)
        vision.assert_greedy_outputs(llm, prompts, outputs, TOLERANCE)
    assert steps.keys() == {"a prefill", "whole"}


@pytest.mark.slow
def test_an_embedding_that_reads_the_device_keeps_fallback_steps(tmp_path, monkeypatch):
    from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration as Model

    def embed_checked(model, input_ids, embed=Model.embed_input_ids, **options):
        assert input_ids.min().item() >= 0
        return embed(model, input_ids, **options)

    monkeypatch.setattr(Model, "embed_input_ids", embed_checked)
    with open_engine(vision.save_vision_model(tmp_path, "qwen3_vl", **SHAPE), **OPTIONS) as llm:
        with count_steps(llm) as steps:
            assert vision.compute_image_prompt_errors(llm).max() < TOLERANCE
        assert steps.keys() == {FallbackReason.EMBEDDING_USES_HOST}


def ask_for_colour(url, colour):
    """Return the server's answer about an image that has one `colour`."""
    Image.new("RGB", (64, 64), colour).save(buffer := io.BytesIO(), "PNG")
    image_url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": image_url}}]
    content.append({"type": "text", "text": "What color is this image?"})
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 12}
    response = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=300)
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.slow
def test_a_pretrained_model_describes_images_over_http():
    flags = [PRETRAINED_MODEL, "--dtype=float32", "--max-model-len=256", "--max-num-seqs=2"]
    # One tile of 512 pixels, where the default is 17.
    flags += ['--mm-processor-kwargs={"do_image_splitting": false, "size": {"longest_edge": 512}}']
    flags += ['--limit-mm-per-prompt={"image": 1}', "--max-num-batched-tokens=128"]
    with run_server(flags, env=os.environ | SERVER_ENV) as server:
        for colour in "red", "blue":
            assert colour in ask_for_colour(server.url, colour).lower()
        report = fetch_compile_report(server.url)
    assert report["pipeline"] == "splice" and report["built_after_ready"] == {}
    assert report["steps"]["whole"] and report["steps"]["ordinary"].keys() == {"a prefill"}
