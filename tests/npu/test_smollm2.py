"""Real weights on the NPU platform, through `LLM` and through `vllm serve`."""

import json
import os

import httpx
import pytest
import torch
from transformers import AutoTokenizer
from vllm import SamplingParams

from tests.npu.serving import get_matches, open_npu_engine
from tests.support.engines import get_report
from tests.support.models import compute_reference_logprobs
from tests.support.servers import SERVER_ENV
from vllm_plugin.cli.bench.server import run_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "def fibonacci(n):", "Water boils at"]
PROMPTS = [AutoTokenizer.from_pretrained(MODEL).encode(text) for text in TEXTS]
NEW_TOKENS = 8
# Small, because the fake CANN computes each warmup on one core.
LIMITS = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 4}
EXPECTED_MATCHES = {"rope_kv_write": 30, "add_rms_norm": 60, "rms_norm": 1, "silu_mul": 30}


def assert_completion_matches_transformers(prompt, tokens, logprobs):
    """Assert that `tokens` and their `logprobs` are Transformers' greedy completion of `prompt`."""
    expected = compute_reference_logprobs(MODEL, [*prompt, *tokens[:-1]])[-NEW_TOKENS:].max(-1)
    assert list(tokens) == expected.indices.tolist()
    torch.testing.assert_close(torch.tensor(logprobs), expected.values, rtol=0, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "piecewise"])
def test_offline_generation_matches_transformers(mode):
    sizes = {"compilation_config": {"prefill_cudagraph_capture_token_sizes": [4, 16]}}
    with open_npu_engine(MODEL, mode, **LIMITS, **({} if mode == "eager" else sizes)) as llm:
        params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0)
        outputs = llm.generate([{"prompt_token_ids": p} for p in PROMPTS], params, use_tqdm=False)
        assert get_matches(get_report(llm)) == ([] if mode == "eager" else [EXPECTED_MATCHES])
    for prompt, (result,) in zip(PROMPTS, (output.outputs for output in outputs), strict=True):
        logprobs = [entry.logprob for step in result.logprobs for entry in step.values()]
        assert_completion_matches_transformers(prompt, result.token_ids, logprobs)


@pytest.mark.slow
def test_a_server_with_full_decode_graphs_matches_transformers():
    settings = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [4]}
    flags = [f"--{name}={value}" for name, value in LIMITS.items()]
    flags += ["--dtype=float16", "--kv-cache-memory-bytes=32M", "-cc", json.dumps(settings)]
    environment = os.environ | SERVER_ENV
    request = {"prompt": PROMPTS, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0}
    with (
        run_server([MODEL, *flags], env=environment) as (url, _),
        httpx.Client(timeout=120) as client,
    ):
        response = client.post(f"{url}/v1/completions", json=request | {"return_token_ids": True})
        rpc_response = client.post(f"{url}/collective_rpc", json={"method": "compile_report"})
    for prompt, choice in zip(PROMPTS, response.json()["choices"], strict=True):
        logprobs = choice["logprobs"]["token_logprobs"]
        assert_completion_matches_transformers(prompt, choice["token_ids"], logprobs)
    (report,) = rpc_response.json()["results"]
    assert (report["device"], report["compiles_after_ready"]) == ("npu", 0)
    assert get_matches(report) == [EXPECTED_MATCHES]
    assert report["ranges"][0]["captured_sizes"] == [4]
