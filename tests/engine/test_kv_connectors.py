"""KV connectors move a prompt's KV cache between engines, on the detected device."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from tests.support import async_connector
from tests.support.engines import (
    GREEDY,
    assert_greedy_tokens,
    create_prompts,
    generate_tokens,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.models import LAYERS

pytestmark = pytest.mark.slow
BLOCK_SIZE = 128
NEW_TOKENS = 8
# The largest distance of a greedy token's log-probability from the highest one, in float16.
TOLERANCE = 0.05
# Both fit one step. After a block is loaded, only the rest of the first fits a piecewise graph.
BATCH = create_prompts(BLOCK_SIZE + 9, 2 * BLOCK_SIZE - 3)


def open_connector_engine(model_directory, kv_transfer_config, **options):
    """Return the context of a float16 engine with both kinds of graph and no prefix cache."""
    sizes = {
        "prefill_cudagraph_capture_token_sizes": [16],
        "decode_cudagraph_capture_request_sizes": [2],
    }
    return open_engine(
        model_directory,
        dtype="float16",
        block_size=BLOCK_SIZE,
        max_num_batched_tokens=512,
        max_num_seqs=2,
        num_gpu_blocks_override=8,
        enable_prefix_caching=False,
        kv_transfer_config=kv_transfer_config,
        **options or {"compilation_config": sizes},
    )


def configure_file_connector(directory, role):
    """Return the `kv_transfer_config` of vLLM's connector that stores files in `directory`."""
    extra = {"shared_storage_path": str(directory)}
    return {"kv_connector": "ExampleConnector", "kv_role": role, "kv_connector_extra_config": extra}


def generate_separately(llm):
    """Return the greedy tokens of each prompt of `BATCH`, and how many tokens were not computed."""
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    outputs = [llm.generate({"prompt_token_ids": p}, params, use_tqdm=False)[0] for p in BATCH]
    tokens = [list(output.outputs[0].token_ids) for output in outputs]
    return tokens, [output.num_cached_tokens for output in outputs]


@torch.inference_mode()
def fill_free_blocks_with_nan(llm):
    """Leave NaN in every block but the null block, as a request that overflows does."""
    for cache in get_worker(llm).model_runner.kv_caches:
        cache[1:] = math.nan


def count_steps(llm, path):
    """Return how many steps have taken `path`, such as "piecewise"."""
    by_range = llm.collective_rpc("get_serving_counts")[0]["by_range"]
    return sum(paths.get(path, 0) for paths in by_range.values())


def test_an_engine_loads_the_files_that_it_has_saved(model, tmp_path):
    with open_connector_engine(
        model("qwen3"), configure_file_connector(tmp_path, "kv_both")
    ) as llm:
        expected, cached_counts = generate_separately(llm)
        assert cached_counts == [0, 0]
        for prompt, tokens in zip(BATCH, expected, strict=True):
            assert_greedy_tokens(model("qwen3"), prompt, tokens, TOLERANCE)
        paths = list(tmp_path.glob("*/*.safetensors"))
        assert len(paths) == len(BATCH) * LAYERS

        fill_free_blocks_with_nan(llm)
        assert generate_separately(llm) == (expected, [BLOCK_SIZE] * 2)
        assert count_steps(llm, "piecewise") == 1
        assert count_steps(llm, "full") == 4 * (NEW_TOKENS - 1)
        assert generate_tokens(llm, BATCH, NEW_TOKENS, GREEDY, GREEDY) == expected

        # The tokens depend on the files, so attention has read what the connector loaded.
        for path in paths:
            save_file({"kv_cache": -load_file(path)["kv_cache"]}, path)
        altered, _ = generate_separately(llm)
        assert all(tokens != original for tokens, original in zip(altered, expected, strict=True))
        report = get_report(llm)
    assert (report["built_after_ready"], report["steps"]["whole"]) == ({}, 0)
    assert "a KV connector" in report["steps"]["ordinary"]


@pytest.mark.slow
def test_a_consumer_generates_the_tokens_of_a_plain_engine(model, tmp_path):
    """The consumer has other embeddings for the loaded tokens, so it cannot recompute them."""
    with open_connector_engine(model("qwen3"), None) as llm:
        expected, _ = generate_separately(llm)
    storage = tmp_path / "storage"
    producer = configure_file_connector(storage, "kv_producer")
    with open_connector_engine(model("qwen3"), producer, enforce_eager=True) as llm:
        generate_tokens(llm, BATCH, 1)

    consumer_model = shutil.copytree(model("qwen3"), tmp_path / "model")
    loaded_ids = {token for prompt in BATCH for token in prompt[:BLOCK_SIZE]}
    for prompt, tokens in zip(BATCH, expected, strict=True):
        loaded_ids -= {*prompt[BLOCK_SIZE:], *tokens}
    weights = load_file(consumer_model / "model.safetensors")
    weights["model.embed_tokens.weight"][list(loaded_ids)] = math.nan
    save_file(weights, consumer_model / "model.safetensors", {"format": "pt"})
    assert len(loaded_ids) > BLOCK_SIZE / 2
    consumer = configure_file_connector(storage, "kv_consumer")
    with open_connector_engine(str(consumer_model), consumer) as llm:
        assert generate_separately(llm) == (expected, [BLOCK_SIZE] * 2)


@pytest.mark.slow
def test_an_asynchronous_load_may_end_inside_a_block(model):
    connector = {
        "kv_connector": "AsyncTokenConnector",
        "kv_connector_module_path": async_connector.__name__,
        "kv_role": "kv_both",
    }
    async_connector.STORE.clear()
    with open_connector_engine(model("qwen3"), connector) as llm:
        expected, _ = generate_separately(llm)
        fill_free_blocks_with_nan(llm)
        assert generate_separately(llm) == (expected, [len(prompt) - 1 for prompt in BATCH])


@pytest.mark.slow
def test_the_benchmark_connector_skips_the_prefill(model):
    connector = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    with open_connector_engine(model("qwen3"), connector) as llm:
        tokens, cached_counts = generate_separately(llm)
    assert cached_counts == [len(prompt) - 1 for prompt in BATCH]
    assert list(map(len, tokens)) == [NEW_TOKENS] * 2
