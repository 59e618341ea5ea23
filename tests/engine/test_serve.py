"""SmolLM2 over HTTP, from a real `vllm serve`."""

import functools
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.html_pages import ParsedPage
from tests.support.servers import (
    SERVER_ENV,
    fetch_compile_report,
    get_counter_total,
    get_metric_samples,
    wait_until,
)
from vllm_plugin.cli.__main__ import main
from vllm_plugin.cli.bench.server import run_server
from vllm_plugin.steps.fallback import FallbackReason

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Water boils at",
    "Here is a list of the planets of the solar system, in order from the sun, with a short note "
    "on the size and the atmosphere of each, written for children who are learning to read:",
]
NEW_TOKENS = 24
API_KEY = "key-for-tests"
APPLE_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "ripe": {"type": "boolean"}},
    "required": ["colour", "ripe"],
    "additionalProperties": False,
}
# vLLM constrains the arguments only of a strict tool.
APPLE_FUNCTION = {"name": "add_apple", "parameters": APPLE_SCHEMA, "strict": True}
APPLE_TOOL = {"type": "function", "function": APPLE_FUNCTION}
GRAMMAR_OPTIONS = {
    "response_format": {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "apple", "schema": APPLE_SCHEMA},
        }
    },
    "tools": {
        "tools": [APPLE_TOOL],
        "tool_choice": {"type": "function", "function": {"name": "add_apple"}},
    },
}


@pytest.fixture(scope="module")
def url():
    """Yield the URL of a server for `MODEL` that requires `API_KEY`."""
    flags = ["--dtype", "float32", "--max-model-len", "512", "--max-num-batched-tokens", "256"]
    flags += ["--max-num-seqs", "16", "--compilation-config", '{"compile_sizes": [1, 16]}']
    # A step here takes longer than the default allows for a multi-step batch.
    flags += ["--additional-config.splice.in_flight_ms", "2000", "--api-key", API_KEY]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with run_server([MODEL, *flags], env=os.environ | SERVER_ENV) as server:
        yield server.url


@pytest.fixture(scope="module")
def client(url):
    """Return an OpenAI client for the server."""
    return openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)


@pytest.fixture(scope="module")
def tokenizer():
    """Return the tokenizer of `MODEL`."""
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def generate_reference():
    """Return a function from prompt ids to Transformers' greedy tokens and their logprobs."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    @functools.cache
    def generate_greedily(*ids):
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        output = model.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, **options)
        logprobs = torch.cat(output.logits).log_softmax(-1).max(-1).values
        return output.sequences[0, len(ids) :].tolist(), logprobs.tolist()

    return lambda ids: generate_greedily(*ids)


def request_completion(client, prompt, **options):
    """Return the server's completion of `prompt`, greedy unless `options` say otherwise."""
    options = {"temperature": 0, "max_tokens": NEW_TOKENS} | options
    extra = {"return_token_ids": True}
    return client.completions.create(model=MODEL, prompt=prompt, extra_body=extra, **options)


def test_sixteen_clients_get_transformers_greedy_tokens(client, tokenizer, generate_reference):
    expected = [generate_reference(tokenizer.encode(prompt))[0] for prompt in PROMPTS]
    with ThreadPoolExecutor(16) as clients:
        responses = clients.map(lambda prompt: request_completion(client, prompt), PROMPTS * 4)
    assert [response.choices[0].token_ids for response in responses] == expected * 4


def test_chat_matches_transformers(client, tokenizer, generate_reference):
    messages = [{"role": "user", "content": "Name three colours."}]
    response = client.chat.completions.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=NEW_TOKENS
    )
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(generate_reference(prompt)[0], skip_special_tokens=True)
    assert response.choices[0].message.content == expected


def test_streamed_chunks_equal_the_completion(client):
    chunks = [
        chunk.choices[0].text for chunk in request_completion(client, PROMPTS[0], stream=True)
    ]
    assert len(chunks) > 1
    assert "".join(chunks) == request_completion(client, PROMPTS[0]).choices[0].text


def test_sixteen_paced_streams_equal_their_completions(client):
    def stream_completion(prompt):
        usage = {"stream_options": {"include_usage": True}}
        *chunks, last = request_completion(client, prompt, stop="zebra", stream=True, **usage)
        text = "".join(chunk.choices[0].text for chunk in chunks)
        return text, chunks[-1].choices[0].finish_reason, last.usage

    response = request_completion(client, PROMPTS[1])
    with ThreadPoolExecutor(16) as clients:
        streams = list(clients.map(stream_completion, [PROMPTS[1]] * 16))
    assert streams == [(response.choices[0].text, "length", response.usage)] * 16


def test_sampling_is_determined_by_the_seed(client):
    first, repeated, other = (
        request_completion(client, PROMPTS[2], temperature=1, top_p=0.95, seed=seed)
        .choices[0]
        .token_ids
        for seed in (1, 1, 2)
    )
    assert first == repeated != other


def test_logprobs_match_transformers(client, tokenizer, generate_reference):
    logprobs = request_completion(client, PROMPTS[1], logprobs=3).choices[0].logprobs
    expected = generate_reference(tokenizer.encode(PROMPTS[1]))[1]
    assert logprobs.token_logprobs == pytest.approx(expected, abs=5e-3)
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs


def test_streamed_logprobs_end_at_a_stop_token(client, tokenizer, generate_reference):
    tokens, expected = generate_reference(tokenizer.encode(PROMPTS[3]))
    length = 1 + next(n for n in range(10, NEW_TOKENS) if tokens.index(tokens[n]) == n)
    options = {"temperature": 0, "max_tokens": NEW_TOKENS, "logprobs": 5, "stream": True}
    stop = {"stop_token_ids": [tokens[length - 1]]}
    chunks = client.completions.create(model=MODEL, prompt=PROMPTS[3], extra_body=stop, **options)
    logprobs = [value for chunk in chunks for value in chunk.choices[0].logprobs.token_logprobs]
    assert logprobs == pytest.approx(expected[:length], abs=5e-3)


@pytest.mark.parametrize("name", GRAMMAR_OPTIONS)
def test_structured_output_follows_the_schema_in_full_steps(url, client, name):
    def request_apple(**options):
        messages = [{"role": "user", "content": "Describe an apple in JSON."}]
        options |= GRAMMAR_OPTIONS[name] | {"temperature": 0, "max_tokens": 60}
        response = client.chat.completions.create(model=MODEL, messages=messages, **options)
        message = response.choices[0].message
        return message.tool_calls[0].function.arguments if name == "tools" else message.content

    def count_fallback_steps():
        return Counter(fetch_compile_report(url)["steps"]["ordinary"])

    before, text = count_fallback_steps(), request_apple()
    assert count_fallback_steps() - before == {FallbackReason.PREFILL: 1}
    apple = json.loads(text)
    assert apple["colour"] in ("red", "green")
    assert isinstance(apple["ripe"], bool)
    assert text == request_apple(logprobs=True, extra_body={"logprob_token_ids": [5]})
    assert (count_fallback_steps() - before)[FallbackReason.LOGPROBS] > 0


def test_serving_compiles_nothing_and_uses_the_fused_graphs(url):
    report = fetch_compile_report(url)
    assert (report["traces"], report["compiles_after_ready"]) == (1, 0)
    assert report["steps"]["whole"] > report["steps"]["rounds"] > 0
    assert all(entry["warmed"] for entry in report["ranges"])
    assert {entry["matches"]["rope_kv_write"] for entry in report["ranges"]} == {30}
    assert report["ranges"][0]["matches"]["linear_add"] == 60
    assert report["ranges"][-1]["matches"]["add_rms_norm"] == 60


def test_metrics_match_the_report(url, client):
    request_completion(client, PROMPTS[3] * 8)
    steps = fetch_compile_report(url)["steps"]
    by_range = steps["by_range"]
    expected = {
        (compile_range, path): count
        for compile_range, counts in by_range.items()
        for path, count in counts.items()
    }
    assert sum(expected.values()) == steps["whole"] + sum(steps["ordinary"].values())
    assert by_range["1"]["whole"] >= NEW_TOKENS - 1

    def get_published_steps():
        return {
            (s.labels["range"], s.labels["path"]): s.value
            for s in get_metric_samples(url, "splice_steps")
        }

    wait_until(lambda: get_published_steps() == expected)
    misses = get_counter_total(url, "splice_steps", path="none")
    assert get_counter_total(url, "splice_graph_misses", model_name=MODEL) == misses
    assert get_counter_total(url, "splice_graph_replays") == sum(expected.values()) - misses
    assert [sample.value for sample in get_metric_samples(url, "splice_builds_after_ready")] == [0]


def test_inter_token_latency_is_per_token(url, client):
    def get_totals():
        names = "inter_token_latency_seconds", "request_decode_time_seconds"
        totals = [
            get_metric_samples(url, name, part)[0].value
            for name in names
            for part in ("count", "sum")
        ]
        return torch.tensor(totals, dtype=torch.float64)

    before = get_totals()
    response = request_completion(client, PROMPTS[1])
    itl_count, itl_seconds, num_requests, decode_seconds = (get_totals() - before).tolist()
    assert (num_requests, itl_count) == (1, response.usage.completion_tokens - 1)
    assert itl_seconds == pytest.approx(decode_seconds)


def test_explain_shows_the_running_server(url, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)
    report, page = fetch_compile_report(url), tmp_path / "page.html"
    assert main(["explain", "--url", f"{url}/v1/", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "model": MODEL,
        "architectures": ["LlamaForCausalLM"],
        "dtype": "float32",
        "reports": [report],
    }
    assert main(["explain", "--url", url.removeprefix("http://"), "--html", str(page)]) == 0
    text = capsys.readouterr().out
    assert "30 rope_kv_write" in text
    assert f" {report['steps']['whole']} full-step" in text
    assert Path(report["ranges"][0]["code"][0]).read_text() in ParsedPage(page.read_text()).text


@pytest.mark.parametrize(
    ("api_key", "expected"), [("", "requires an API key"), ("wrong", "rejected the API key")]
)
def test_the_report_requires_the_api_key(url, capsys, monkeypatch, api_key, expected):
    monkeypatch.setenv("VLLM_API_KEY", api_key)
    assert main(["explain", "--url", url]) == 2
    assert expected in capsys.readouterr().err
