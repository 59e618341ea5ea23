"""Ten minutes of mixed lengths, features, aborts and preemption, against `vllm serve` on loopback.

`SOAK_SECONDS` sets another duration.
"""

import json
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.support.drafts import save_speculative_models
from tests.support.engines import create_prompts
from tests.support.lora import compute_peft_logprobs, save_adapters
from tests.support.servers import fetch_compile_report, get_counter_total, run_small_server

DURATION_SECONDS = int(os.environ.get("SOAK_SECONDS", 600))
CLIENT_COUNT = 24
# The allocators and the prefix cache fill up in the first two minutes.
WARMUP_FRACTION = 0.2
SAMPLING_OPTIONS = [
    *[{"temperature": 0}] * 12,
    *[{"temperature": 0.8, "top_p": 0.9}, {"top_k": 20, "presence_penalty": 1}] * 6,
    {"temperature": 0, "logprobs": 2},
    {"bad_words": ["<7>"]},
    # Tokens from 10 to 99, for longer than any request.
    *[{"structured_outputs": {"regex": "(<[1-9][0-9]>){99}"}}] * 2,
]
LORA_FLAGS = ["--enable-lora", "--max-loras=2", "--enable-lora-embedding-modules"]


@contextmanager
def load_adapter(http, name, adapter):
    """Serve the `LoRARequest` `adapter` as `name` in the block, and yield a request's fields."""
    if adapter is None:
        yield {}
        return
    body = {"lora_name": name, "lora_path": adapter.lora_path}
    http.post("/v1/load_lora_adapter", json=body).raise_for_status()
    yield {"model": name}
    http.post("/v1/unload_lora_adapter", json={"lora_name": name}).raise_for_status()


def stream_tokens(http, body, abort_after_tokens):
    """Return the tokens of a streamed completion, which is aborted after `abort_after_tokens`."""
    body, tokens = body | {"stream": True, "return_token_ids": True, "ignore_eos": True}, []
    with http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                tokens += json.loads(line[6:])["choices"][0]["token_ids"]
            if abort_after_tokens <= len(tokens) < body["max_tokens"]:
                break
    return tokens


def run_client(url, seed, deadline, adapters, greedy_completions):
    """Stream random requests until `deadline`, and return the count of each kind.

    A sample of the greedy requests is appended to `greedy_completions`, as (adapter, prompt,
    tokens).
    """
    rng, counts = random.Random(seed), Counter()
    with httpx.Client(base_url=url, timeout=120) as http:
        while time.monotonic() < deadline:
            length = rng.choice([1, 15, 16, 17, rng.randint(2, 300)])
            (prompt,) = create_prompts(length, seed=rng.randrange(50))
            max_tokens, sampling = rng.randint(1, 80), rng.choice(SAMPLING_OPTIONS)
            abort_after_tokens = rng.randint(1, max_tokens) if rng.random() < 0.15 else max_tokens
            adapter = rng.choice(adapters) if adapters and rng.random() < 0.15 else None
            with load_adapter(http, f"adapter-{seed}", adapter) as fields:
                body = {"prompt": prompt, "max_tokens": max_tokens} | sampling | fields
                tokens = stream_tokens(http, body, abort_after_tokens)
            assert abort_after_tokens <= len(tokens) <= max_tokens
            counts["finished" if len(tokens) == max_tokens else "aborted"] += 1
            counts["with an adapter"] += adapter is not None
            if "structured_outputs" in sampling:
                assert all(10 <= token < 100 for token in tokens)
                counts["with a grammar"] += 1
            if sampling.get("temperature") == 0 and rng.random() < 0.05:
                greedy_completions.append((adapter, prompt, tokens))
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("is_mixed", [False, True], ids=["plain", "speculation_and_lora"])
def test_sustained_load_keeps_outputs_correct_and_memory_constant(tmp_path, monkeypatch, is_mixed):
    model_directory, speculation = save_speculative_models(tmp_path, "ngram")
    log, adapters, greedy_completions = tmp_path / "log", [], []
    flags = ["--block-size=16", "--num-gpu-blocks-override=60"]
    if is_mixed:
        monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        adapters = list(save_adapters(model_directory, tmp_path).values())
        flags += [*LORA_FLAGS, "--speculative-config", json.dumps(speculation)]
    with (
        run_small_server(model_directory, *flags, log=log) as server,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        server_process = psutil.Process(server.process.pid)
        processes = [server_process, *server_process.children(recursive=True)]
        deadline = time.monotonic() + DURATION_SECONDS
        clients = [
            pool.submit(run_client, server.url, n, deadline, adapters, greedy_completions)
            for n in range(CLIENT_COUNT)
        ]
        rss_mib = []
        while time.monotonic() < deadline and not any(each.done() for each in clients):
            rss_mib.append(sum(process.memory_info().rss for process in processes) >> 20)
            time.sleep(5)
        counts = sum((each.result() for each in clients), Counter())
        report = fetch_compile_report(server.url)
        preemption_count = get_counter_total(server.url, "num_preemptions")
        accepted_count = get_counter_total(server.url, "spec_decode_num_accepted_tokens")
    steady_rss_mib = rss_mib[int(WARMUP_FRACTION * len(rss_mib)) :]
    print(f"{dict(counts)}, {preemption_count:.0f} preemptions, {len(greedy_completions)} checked")
    print(f"{accepted_count:.0f} accepted draft tokens. Steps: {report['steps']}")
    print(f"MiB: {rss_mib[:: max(len(rss_mib) // 10, 1)]}, then {rss_mib[-1]}")
    assert counts["finished"] and counts["aborted"] and counts["with a grammar"]
    assert preemption_count
    assert (counts["with an adapter"] and accepted_count) if is_mixed else report["steps"]["whole"]
    assert report["built_after_ready"] == {}
    assert "ERROR" not in log.read_text()
    for adapter, prompt, tokens in greedy_completions:
        logprobs = compute_peft_logprobs(model_directory, adapter, prompt + tokens[:-1])
        logprobs = logprobs[-len(tokens) :]
        assert (logprobs.amax(1) - logprobs[range(len(tokens)), tokens]).max() < 5e-3
    assert max(steady_rss_mib) < 1.01 * steady_rss_mib[0]
