"""Vision models with the CUDA worker, in graphs and full steps, against Transformers."""

from contextlib import ExitStack, contextmanager
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.cuda.engine.interpreted_engine import (
    _get_kv_cache,
    emulate_hopper_graphs,
    use_cuda_worker_on_cpu,
)
from tests.cuda.engine.test_models import LAYERS, MAX_ERROR, SCALE, get_matches
from tests.kernels.cuda.operands import INTERPRETED
from tests.support import vision
from tests.support.engines import get_build_counts, get_report, get_worker, open_engine
from vllm_plugin.devices.cpu.platform import SpliceCpuPlatform
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.ops import fused

SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": 96 * SCALE, "intermediate_size": 112 * SCALE}
SHAPE |= {"num_attention_heads": 2 * SCALE, "num_key_value_heads": SCALE, "head_dim": 48}
# The first image of `create_mixed_prompts` does not fit the first step.
OPTIONS = {"max_num_batched_tokens": 18, "max_num_seqs": 4, "max_model_len": 96, "block_size": 16}
OPTIONS |= vision.OPTIONS | {"additional_config": {"splice": {"kernel_selection": "plugin"}}}
CAPTURE_SIZES = {"decode_cudagraph_capture_request_sizes": [1, 4]}
CAPTURE_SIZES |= {"prefill_cudagraph_capture_token_sizes": [18]}
FUSED_LAYER = {"rope_attention": LAYERS, "gated_linear": LAYERS}
QWEN_LAYER = FUSED_LAYER | {"mrope_cos_sin": LAYERS}
NEW_TOKENS = 3 if INTERPRETED else 20
pytestmark = pytest.mark.slow if INTERPRETED else []


def run_image_attention(q, k, out, cu_seqlens_q, seqused_k, block_table, mm_prefix_range, **rest):
    """Replace vLLM's Triton attention with the reference op."""
    key_ends = torch.zeros(len(q), dtype=torch.int32)
    for row, (start, end) in enumerate(pairwise(cu_seqlens_q.tolist())):
        positions = torch.arange(start - end, 0) + seqused_k[row]
        for first, last in () if mm_prefix_range is None else mm_prefix_range[row].tolist():
            key_ends[start:end][(first <= positions) & (positions <= last)] = last + 1
    batch = _get_kv_cache(k), block_table, cu_seqlens_q, seqused_k
    softmax = rest["softmax_scale"], rest["window_size"][0] + 1, 0.0
    fused.PAGED_ATTENTION.reference(q, *batch, *softmax, out, None, key_ends)


@contextmanager
def start_engine(directory, backend=None, is_hopper=True, **options):
    """Yield an engine on a GPU, or else in the interpreter.

    Args:
        backend: The interpreter's attention backend, if it is not FlashAttention.
        is_hopper: Whether the interpreter also runs vLLM's kernels and the sampler, which is slow.
    """
    options |= {"compilation_config": dict(CAPTURE_SIZES)}
    with ExitStack() as stack:
        if INTERPRETED:
            stack.enter_context(use_cuda_worker_on_cpu())
        if INTERPRETED and is_hopper:
            stack.enter_context(emulate_hopper_graphs())
        if INTERPRETED and backend:
            select = patch.object(SpliceCpuPlatform, "get_attn_backend_cls", return_value=backend)
            stack.enter_context(select)
            stack.enter_context(patch.object(triton_attn, "unified_attention", run_image_attention))
        yield stack.enter_context(open_engine(directory, **OPTIONS | options))


def test_qwen3_vl_decodes_after_images_in_full_steps(tmp_path):
    directory = vision.save_vision_model(tmp_path, "qwen3_vl", **SHAPE)
    with start_engine(directory, dtype="float16") as llm:
        assert get_matches(llm)[0].items() >= QWEN_LAYER.items()
        vision.assert_serves_images(llm, MAX_ERROR, NEW_TOKENS)


def test_qwen2_5_vl_resumes_images_after_a_warm_start(tmp_path):
    directory = vision.save_vision_model(tmp_path, "qwen2_5_vl", **SHAPE)
    with start_engine(directory, is_hopper=False, dtype="float16") as llm:
        assert get_matches(llm)[0].items() >= QWEN_LAYER.items()
        assert vision.compute_image_prompt_errors(llm, 2).max() < MAX_ERROR
    with start_engine(directory, is_hopper=False, dtype="float16") as llm:
        assert get_build_counts(get_report(llm)) == (0, 0)
        vision.assert_resumes_images(llm, MAX_ERROR, NEW_TOKENS)


def test_gemma_attends_within_images_and_decodes_in_full_steps(tmp_path):
    if not INTERPRETED and query_device().capability >= 100:
        pytest.skip("vLLM's composite with FlashInfer keeps fallback steps")
    # vLLM selects its composite backend only for that head size.
    shape = SHAPE | {"head_dim": 32 if INTERPRETED else 256}
    directory = vision.save_vision_model(tmp_path, "gemma3", **shape)
    backend = "vllm_plugin.devices.cuda.image_attention.ImageAttentionBackend"
    options = {"dtype": "bfloat16", "disable_chunked_mm_input": True}  # As on the CUDA platform.
    with start_engine(directory, backend, is_hopper=False, **options) as llm:
        if INTERPRETED or query_device().capability == 90:
            (group, *_), *_ = get_worker(llm).model_runner.attn_groups
            assert group.backend.get_name() == AttentionBackendEnum.TRITON_FLASH_ATTN.name
        assert get_matches(llm)[0].items() >= FUSED_LAYER.items()
        vision.assert_serves_images(llm, vision.BFLOAT16_TOLERANCE, NEW_TOKENS)
