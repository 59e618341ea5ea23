"""Compare the outputs of several ranks with those of one rank."""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import httpx
import torch

from tests.support.drafts import save_speculative_models
from tests.support.engines import create_prompts, generate_logprobs, open_engine
from tests.support.servers import get_counter_total, run_small_server, wait_until

# Prefills with and without a graph, one in two chunks, and decode batches with padding.
BATCHES = [create_prompts(*lengths) for lengths in ([150], [3], [5, 1, 9], [2, 300, 71])]
PROMPTS = list(itertools.chain(*BATCHES))
NEW_TOKENS = 4
# Five experts do not divide among the ranks.
MOE_SHAPE = {"num_hidden_layers": 2, "num_experts": 5, "num_experts_per_tok": 2}
MOE_SHAPE |= {"moe_intermediate_size": 96, "norm_topk_prob": True}


def generate_results(llm):
    """Return the greedy tokens and all logprobs for each of `PROMPTS`."""
    return [each for batch in BATCHES for each in generate_logprobs(llm, batch, NEW_TOKENS)]


def generate_on_one_rank(model_directory, **options):
    """Return the `generate_results` of one rank, without compilation or graphs."""
    with open_engine(model_directory, enforce_eager=True, **options) as llm:
        return generate_results(llm)


def _assert_steps_match(tokens, top_logprobs, expected_result, tolerance):
    """Assert that each step has the expected logprobs, until a near tie selects another token.

    `top_logprobs` has, for each step, the logprobs to compare by token ID.
    """
    steps = zip(tokens, top_logprobs, *expected_result, strict=True)
    for token, logprobs, expected_token, expected_logprobs in steps:
        errors = torch.tensor(list(logprobs.values())) - expected_logprobs[list(logprobs)]
        assert errors.abs().max() < tolerance
        if token != expected_token:
            assert expected_logprobs[expected_token] - expected_logprobs[token] < tolerance
            return


def assert_engine_matches(llm, expected_results, tolerance):
    """Assert that `llm` has the tokens of `expected_results`, and all their logprobs."""
    for (tokens, logprobs), expected in zip(generate_results(llm), expected_results, strict=True):
        by_token = [dict(enumerate(step)) for step in logprobs.tolist()]
        _assert_steps_match(tokens, by_token, expected, tolerance)


@contextmanager
def run_data_parallel_server(model_directory, *flags, log):
    """Yield a server with two data-parallel engines. Its processes fork, to import vLLM once."""
    flags = "--data-parallel-size=2", "--api-server-count=1", *flags
    memory = "--kv-cache-memory-bytes=33554432", "--gpu-memory-utilization=0.05"
    with (
        patch.dict(os.environ, VLLM_WORKER_MULTIPROC_METHOD="fork"),
        run_small_server(model_directory, *flags, *memory, log=log) as server,
    ):
        yield server


def assert_server_matches(server, expected_results, tolerance):
    """Assert that both engines of `server` have `expected_results`, alone and at the same time."""

    def check_completion(engine, index):
        body = {"prompt": PROMPTS[index], "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 5}
        body |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        options = {"headers": {"X-data-parallel-rank": str(engine)}, "timeout": 120}
        response = httpx.post(f"{server.url}/v1/completions", json=body, **options)
        (choice,) = response.raise_for_status().json()["choices"]
        by_token = [
            {int(name.removeprefix("token_id:")): value for name, value in step.items()}
            for step in choice["logprobs"]["top_logprobs"]
        ]
        _assert_steps_match(choice["token_ids"], by_token, expected_results[index], tolerance)

    # The idle engine runs dummy batches. The third request reads the prefix that the first cached.
    for engine, index in (1, 0), (0, 0), (1, 0), (0, 1), (1, 1):
        check_completion(engine, index)
    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        indices = range(len(PROMPTS))
        list(clients.map(check_completion, [index % 2 for index in indices], indices))
    wait_until(lambda: get_counter_total(server.url, "prefix_cache_hits", engine="1"))


def assert_data_parallel_mtp_matches(directory, family, tolerance, *flags, **options):
    """Assert that two expert-parallel engines with MTP match one rank that has `options`."""
    model_directory, speculation = save_speculative_models(directory, "mtp", family, 2)
    expected = generate_on_one_rank(model_directory, **options)
    flags += "--enable-expert-parallel", f"--speculative-config={json.dumps(speculation)}"
    with run_data_parallel_server(model_directory, *flags, log=directory / "log") as server:
        assert_server_matches(server, expected, tolerance)
        assert_engines_use_paths(server, "full")
        wait_until(lambda: get_counter_total(server.url, "spec_decode_num_draft_tokens"))


def assert_engines_use_paths(server, *paths):
    """Assert that both engines of `server` have run a step on each of `paths`."""
    for engine, path in itertools.product("01", paths):
        labels = {"engine": engine, "path": path}
        wait_until(lambda labels=labels: get_counter_total(server.url, "splice_steps", **labels))
