"""LoRA adapters with the CUDA worker and kernels, against Transformers with PEFT."""

from collections import Counter
from contextlib import nullcontext

import pytest

from tests.cuda.engine.interpreted_engine import use_cuda_worker_on_cpu
from tests.cuda.engine.test_models import DENSE_MATCHES, LAYERS, MAX_ERROR, OPTIONS, SHAPE
from tests.kernels.cuda.operands import INTERPRETED
from tests.support.engines import create_prompts, get_report, open_engine
from tests.support.lora import (
    LORA_OPTIONS,
    assert_batch_matches_peft,
    assert_serves_adapters,
    generate_with_adapters,
    get_matches_by_variant,
    save_adapters,
)
from vllm_plugin.devices.cuda.kernels.launch import query_device

pytestmark = pytest.mark.slow
GPU_OPTIONS = {"max_num_batched_tokens": 320, "max_num_seqs": 40, "max_model_len": 384}
CAPTURE_SIZES = [1, 4] if INTERPRETED else [1, 4, 16, 40]
needs_interpreter = pytest.mark.skipif(not INTERPRETED, reason="it counts the launches")


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    """Return the adapters by name."""
    return save_adapters(model("qwen3", **SHAPE), tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def llm(model, interpreted):
    """Yield a Qwen3 engine with two slots."""
    options = OPTIONS | LORA_OPTIONS | ({} if INTERPRETED else GPU_OPTIONS)
    options["compilation_config"] = {"cudagraph_capture_sizes": CAPTURE_SIZES}
    with (
        use_cuda_worker_on_cpu() if interpreted else nullcontext(),
        open_engine(model("qwen3", **SHAPE), **options) as llm,
    ):
        yield llm


def count_step_launches(llm, watcher, adapters):
    """Return the launches of one full step of a batch, by the names of the model's kernels."""
    totals = []
    for new_tokens in 2, 3:
        watcher.launches.clear()
        generate_with_adapters(llm, create_prompts(*[1] * len(adapters)), adapters, new_tokens)
        totals.append(Counter(name.strip("_").removesuffix("_kernel") for name in watcher.launches))
    return totals[1] - totals[0]


def test_each_variant_is_fused(llm):
    base, lora = get_matches_by_variant(llm)
    shared = {"qk_norm_rope_kv_write": LAYERS, "rope_attention": LAYERS, "rms_norm": 1}
    fused = {"lora_linear": LAYERS, "lora_gated_linear": LAYERS, "lora_linear_add": 2 * LAYERS}
    assert base[:2] == [DENSE_MATCHES | shared] * 2
    assert lora[0] == fused | shared
    assert (lora[1] == lora[0]) == (query_device().capability < 100)
    assert get_report(llm)["steps"]["self_check_error"] is None


def test_adapters_match_peft(llm, adapters):
    assert_serves_adapters(llm, adapters, MAX_ERROR, new_tokens=2 if INTERPRETED else 24)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter would take minutes")
@pytest.mark.parametrize("request_count", [11, 37])
def test_large_batches_match_peft(llm, adapters, request_count):
    batch = ([adapters["linear"], None, adapters["embeddings"]] * 13)[:request_count]
    lengths = [300, *[3] * (request_count - 1)]
    assert assert_batch_matches_peft(llm, batch, lengths, 12, MAX_ERROR) >= 9
    assert get_report(llm)["built_after_ready"] == {}


@needs_interpreter
def test_a_batch_without_adapters_has_the_launches_of_the_base_model(llm, interpreted):
    launches = count_step_launches(llm, interpreted, [None])
    # As in `test_a_decode_step_replays_five_launches_a_layer`, which has no `enable_lora`.
    assert launches == {"one_token": 4 * LAYERS + 1, "decode": LAYERS, "rows": 1}


@needs_interpreter
def test_an_adapter_adds_one_launch_to_each_matmul(llm, interpreted, adapters):
    base = count_step_launches(llm, interpreted, [None])
    launches = count_step_launches(llm, interpreted, [adapters["linear"]])
    # The embedding and the LM head expand on their own, and the latter also shrinks.
    assert launches == base + Counter(shrink_one_token=4 * LAYERS + 1, expand=2)
