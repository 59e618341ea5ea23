"""A model with MLA under the CUDA worker: vLLM's attention inside full steps, and the rules."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
from vllm.v1.attention.backends import fa_utils

from tests.cuda.engine.interpreted_engine import emulate_hopper_graphs, use_cuda_worker_on_cpu
from tests.kernels.cuda.operands import INTERPRETED
from tests.support import decode_checks, deepseek
from tests.support.engines import (
    compute_logprob_errors,
    create_prompts,
    get_build_counts,
    get_report,
    open_engine,
)
from vllm_plugin.devices.cpu.graphs import record_as_one_call
from vllm_plugin.devices.cpu.platform import SpliceCpuPlatform
from vllm_plugin.devices.latent_attention import UnusedPrefillBackend
from vllm_plugin.steps import latent_metadata
from vllm_plugin.steps.fallback import FallbackReason

pytestmark = pytest.mark.slow
LAYERS = 2
# On a GPU, DeepSeek-V2-Lite's attention. vLLM's prefill kernels take only these head sizes.
SHAPE = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16}
SHAPE |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "q_lora_rank": 512, "intermediate_size": 2048}
if INTERPRETED:
    SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    SHAPE |= {"q_lora_rank": 32, "intermediate_size": 64}
# With every expert selected, no rounding changes the routing.
SHAPE |= {"num_hidden_layers": LAYERS, "n_routed_experts": 2, "num_experts_per_tok": 2}
SHAPE |= {"n_group": 1, "topk_group": 1}
OPTIONS = {"dtype": "float16", "max_num_batched_tokens": 20, "max_num_seqs": 4, "max_model_len": 96}
OPTIONS |= {"block_size": 16, "num_gpu_blocks_override": 8}
OPTIONS |= {"kernel_config": {"enable_jit_warmup": not INTERPRETED}}
CAPTURE_SIZES = {"decode_cudagraph_capture_request_sizes": [1, 4]}
CAPTURE_SIZES |= {"prefill_cudagraph_capture_token_sizes": [20]}
# For log-probabilities in float16. A wrong mask, position or scale is off by tenths.
MAX_ERROR = 0.03


@record_as_one_call
def _attend_to_latents(query, rotary_query, latents, keys, block_table, starts, seq_lens, scale):
    """Compute FlashAttention 3's MLA, with zeros in the rows of padding."""
    output, starts, block_size = torch.zeros_like(query), starts.tolist(), keys.shape[1]
    for row, seq_len in enumerate(seq_lens.tolist()):
        tokens, positions = slice(starts[row], starts[row + 1]), torch.arange(seq_len)
        entries = block_table[row, positions // block_size], positions % block_size, 0
        values = latents[entries].float()
        scores = query[tokens].float() @ values.T
        scores += rotary_query[tokens].float() @ keys[entries].float().T
        query_positions = torch.arange(seq_len - len(scores), seq_len)
        scores.masked_fill_(positions > query_positions[:, None, None], -torch.inf)
        output[tokens] = (scores * scale).softmax(-1) @ values
    return output


@contextmanager
def use_flash_attention_mla_on_cpu():
    """Select vLLM's default MLA backend on Hopper, with its kernel replaced by torch code.

    As in FlashAttention 3, the kernel reads a schedule computed from the lengths beforehand.
    """
    # Without a GPU, the module that the backend imports these from lacks them.
    with patch.multiple(
        fa_utils, create=True, flash_attn_varlen_func=None, get_scheduler_metadata=None
    ):
        from vllm.v1.attention.backends.mla import flashattn_mla

    def run_attention(q, k, v, q_v, block_table, cu_seqlens_q, softmax_scale, **rest):
        batch = block_table, cu_seqlens_q, rest["scheduler_metadata"]
        return _attend_to_latents(q_v, q, v, k, *batch, softmax_scale)

    backend = f"{flashattn_mla.__name__}.FlashAttnMLABackend"
    with (
        use_cuda_worker_on_cpu(),
        emulate_hopper_graphs(),
        patch.object(SpliceCpuPlatform, "get_attn_backend_cls", lambda *_, **__: backend),
        # This backend computes up to 512 query tokens of a request without its prefill backend.
        patch.object(UnusedPrefillBackend, "clone", lambda self: self, create=True),
        patch.multiple(
            flashattn_mla,
            create=True,
            flash_attn_supports_mla=lambda: True,
            get_flash_attn_version=lambda: 3,
            get_scheduler_metadata=lambda cache_seqlens, **_: cache_seqlens.clone(),
            flash_attn_varlen_func=run_attention,
        ),
    ):
        yield


@contextmanager
def start_engine(directory, **options):
    """Yield an engine with the CUDA worker, on a GPU or else in Triton's interpreter."""
    options |= {"compilation_config": dict(CAPTURE_SIZES)}
    options |= {"additional_config": {"splice": {"kernel_selection": "plugin"}}}
    with ExitStack() as stack:
        if INTERPRETED:
            stack.enter_context(use_flash_attention_mla_on_cpu())
        yield stack.enter_context(open_engine(directory, **OPTIONS | options))


def get_max_error(llm):
    """Return the largest error over a chunked prefill, a single token and a padded batch."""
    batches = [30], [1], [5, 1, 9]
    return max(compute_logprob_errors(llm, create_prompts(*b), 2).max() for b in batches)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return the directory of a small DeepSeek-V3."""
    return deepseek.save_deepseek(tmp_path_factory.mktemp("v3"), **SHAPE)


class TestDeepseekV3:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, directory):
        """Yield an engine with vLLM's default MLA backend."""
        with start_engine(directory) as llm:
            yield llm

    def test_every_layer_is_fused(self, llm):
        ranges = get_report(llm)["ranges"]
        assert {entry["matches"]["latent_rope_kv_write"] for entry in ranges} == {LAYERS}
        assert ranges[0]["matches"]["norm_linear"] >= LAYERS

    def test_logprobs_match_transformers(self, llm):
        assert get_max_error(llm) < MAX_ERROR

    @pytest.mark.parametrize("lengths", [[14], [14, 2, 3]], ids=["one request", "padded"])
    def test_decode_steps_are_full_steps(self, llm, lengths):
        decode_checks.assert_decodes_in_full_steps(llm, create_prompts(*lengths), 5)

    def test_a_cached_prefix_is_reused(self, llm):
        decode_checks.assert_serves_cached_prefix(llm, 35, MAX_ERROR)

    def test_preempted_requests_resume(self, llm):
        decode_checks.assert_resumes_after_preemption(llm, create_prompts(28, 30, 29), 8, MAX_ERROR)
        assert get_report(llm)["built_after_ready"] == {}


def test_a_backend_without_an_adapter_takes_fallback_steps_from_a_warm_start(directory):
    if not INTERPRETED and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("this GPU's default is Triton's backend, which needs no adapter")
    with start_engine(directory):
        pass
    with patch.dict(latent_metadata._UPDATE_FUNCTIONS, clear=True), start_engine(directory) as llm:
        assert get_build_counts(get_report(llm)) == (0, 0)
        assert get_max_error(llm) < MAX_ERROR
        steps = get_report(llm)["steps"]
        assert steps["whole"] == 0 and steps["ordinary"][FallbackReason.ATTENTION_METADATA]


@pytest.mark.skipif(INTERPRETED, reason="vLLM's prefill for this backend needs a GPU")
def test_the_triton_backend_runs_in_full_steps(directory):
    with start_engine(directory, attention_backend="TRITON_MLA") as llm:
        assert get_max_error(llm) < MAX_ERROR
        decode_checks.assert_decodes_in_full_steps(llm, create_prompts(14, 2, 3), 5)
