"""Complete models with the CUDA worker and kernels, through real vLLM, against Transformers."""

from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from vllm import SamplingParams

from tests.cuda.engine.interpreted_engine import use_cuda_worker_on_cpu
from tests.kernels.cuda.operands import INTERPRETED
from tests.support.architectures import SHAPES, Architecture
from tests.support.engines import (
    assert_serves_after_reload,
    compute_logprob_errors,
    count_direct_calls,
    create_prompts,
    get_disabled_ops,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.model_table import (
    compute_embedding_errors,
    get_embedding_options,
    save_architecture,
)
from tests.support.vendor_matmuls import define_vendor_ops
from tests.support.w8a8 import save_w8a8
from vllm_plugin.devices.cuda.kernels import attention, matmul
from vllm_plugin.devices.cuda.kernels.launch import Launcher, query_device
from vllm_plugin.devices.cuda.kernels.pointwise import Stages
from vllm_plugin.ops.fp8 import FP8_DTYPE

LAYERS = 2
# The interpreter is slow, and a GPU has to be kept busy for launches to overlap.
SCALE = 1 if INTERPRETED else 16
SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": 96 * SCALE, "intermediate_size": 112 * SCALE}
SHAPE |= {"num_attention_heads": 2 * SCALE, "num_key_value_heads": SCALE}
OPTIONS = {"dtype": "float16", "max_num_batched_tokens": 18, "max_num_seqs": 3, "max_model_len": 96}
# On a GPU, timing could otherwise decline the rules whose matches these tests count.
SETTINGS = {"kernel_selection": "plugin"}
OPTIONS |= {"block_size": 16, "additional_config": {"splice": SETTINGS}}
CAPTURE_SIZES = {"cudagraph_capture_sizes": [1, 4]}
# One prefill in each range, and a padded decode batch.
BATCHES = [18], [1], [5, 1, 9]
# For log-probabilities in float16. A wrong mask, position or scale is off by tenths.
MAX_ERROR = 0.02
DENSE_MATCHES = {"norm_linear": LAYERS, "gated_linear": LAYERS, "linear_add": 2 * LAYERS}
SANDWICH_NORM_MATCHES = {"gated_linear": LAYERS, "sandwich_norm": 2 * LAYERS}


@pytest.fixture(autouse=True, scope="module")
def cuda_worker(interpreted):
    """Without a GPU, run the CUDA worker in the interpreter."""
    with use_cuda_worker_on_cpu() if interpreted else nullcontext():
        yield


def start_engine(directory, compilation=(), **options):
    """Return the context of an engine with this module's options."""
    return open_engine(
        directory, compilation_config=CAPTURE_SIZES | dict(compilation), **OPTIONS | options
    )


def get_matches(llm):
    """Return the match count of each rule that matched, for each compile range."""
    ranges = get_report(llm)["ranges"]
    return [{rule: n for rule, n in entry["matches"].items() if n} for entry in ranges]


def get_max_error(llm, batches=BATCHES, **options):
    """Return the largest log-probability error against Transformers."""
    return max(
        compute_logprob_errors(llm, create_prompts(*lengths), 2, **options).max()
        for lengths in batches
    )


def count_launches(llm, watcher, lengths, new_tokens):
    """Return the kernel launches of the last step, counted by kernel name."""
    totals = []
    for max_tokens in (new_tokens - 1, new_tokens):
        watcher.launches.clear()
        if max_tokens:
            params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
            batch = [
                {"prompt_token_ids": p} for p in create_prompts(*lengths, seed=max_tokens + 50)
            ]
            llm.generate(batch, params, use_tqdm=False)
        totals.append(Counter(name.strip("_").removesuffix("_kernel") for name in watcher.launches))
    return totals[1] - totals[0]


class TestQwen3:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model, cuda_worker):
        """Yield an engine for a small Qwen3."""
        sizes = {"cudagraph_capture_sizes": [1, 4, 18]}
        with start_engine(model("qwen3", **SHAPE), sizes, max_num_seqs=18) as llm:
            yield llm

    def test_every_layer_is_fused(self, llm):
        attention = {"qk_norm_rope_kv_write": LAYERS, "rope_attention": LAYERS}
        assert get_matches(llm) == [DENSE_MATCHES | attention | {"rms_norm": 1}] * 3

    def test_attention_stays_out_of_the_pieces(self, llm):
        *pieces, stitching_graph = (
            Path(path).read_text() for path in get_report(llm)["ranges"][0]["code"]
        )
        assert stitching_graph.count("splice.rope_attention") == LAYERS
        assert "splice.rope_attention" not in "".join(pieces)

    @pytest.mark.slow
    def test_the_doctor_can_check_every_kernel(self, llm):
        with define_vendor_ops() if INTERPRETED else nullcontext():
            (errors_by_op,) = llm.collective_rpc("check_kernels")
        assert errors_by_op == dict.fromkeys(
            op.name for op in get_worker(llm).create_kernel_set().kernels
        )

    def test_logprobs_match_transformers(self, llm):
        assert get_max_error(llm, [*BATCHES, [1] * 17]) < MAX_ERROR

    @pytest.mark.skipif(not INTERPRETED, reason="the interpreter counts the launches")
    @pytest.mark.parametrize(
        ("batch_size", "kernel"), [(1, "one_token"), (3, "tensor_core"), (17, "tensor_core")]
    )
    def test_a_decode_step_replays_five_launches_a_layer(
        self, llm, interpreted, batch_size, kernel
    ):
        direct = count_direct_calls(llm)
        # The final norm and the LM head are the two other launches.
        expected = {kernel: 4 * LAYERS + 1, "decode": LAYERS, "rows": 1}
        expected["rows"] += 2 * LAYERS if batch_size > 16 else 0  # Then so is each layer's norm.
        assert count_launches(llm, interpreted, [1] * batch_size, 2) == expected
        assert not direct

    @pytest.mark.skipif(not INTERPRETED, reason="the interpreter counts the launches")
    def test_a_short_prefill_is_written_before_it_is_attended_to(self, llm, interpreted):
        step = count_launches(llm, interpreted, [4], 1)
        assert (step["rope_kv_write"], step["decode"]) == (LAYERS, 0)

    @pytest.mark.slow
    @pytest.mark.parametrize("lengths", [[70], [70, 3, 9]])
    @torch.inference_mode()
    def test_replays_of_one_step_are_bitwise_identical(self, llm, lengths):
        manager = get_worker(llm).model_runner.cudagraph_manager
        batch = [{"prompt_token_ids": prompt} for prompt in create_prompts(*lengths)]
        # With their prefixes cached, the prompts fit one step, and then decode together.
        llm.generate(batch, SamplingParams(max_tokens=1), use_tqdm=False)
        with patch.object(manager, "run_fullgraph", wraps=manager.run_fullgraph) as replay:
            llm.generate(
                batch, SamplingParams(max_tokens=2, ignore_eos=True, logprobs=-1), use_tqdm=False
            )
        (step,), _ = replay.call_args
        first = manager.run_fullgraph(step)[: len(lengths)].clone()
        assert step.num_reqs >= len(lengths) and first.isfinite().all()
        for _ in range(1 if INTERPRETED else 1000):
            manager.hidden_states.fill_(torch.nan)
            assert torch.equal(manager.run_fullgraph(step)[: len(lengths)], first)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "static", "per_channel"), [("llama", False, True), ("qwen3", True, False)]
)
def test_fp8_models_are_fused(model, tmp_path, interpreted, family, static, per_channel):
    if query_device().capability < 89:
        pytest.skip("the GPU has no FP8")
    directory, reference = save_w8a8(
        model(family, **SHAPE), tmp_path, static, per_channel, FP8_DTYPE
    )
    # That setting leaves more than 16 tokens to the vendor's matmuls.
    settings = {"splice": {"kernel_selection": "static"}}
    with start_engine(directory, additional_config=settings) as llm:
        one, few, large = get_matches(llm)
        mean_errors = [
            compute_logprob_errors(llm, create_prompts(*n), 2, reference=reference).mean()
            for n in BATCHES
        ]
        if interpreted:
            step = count_launches(llm, interpreted, [1], 2)
            del step["cos_sin"]
            assert step == {"one_token": 4 * LAYERS + 1, "decode": LAYERS, "rows": 1}
    assert one == few
    assert one.items() >= {"fp8_linear": LAYERS, "fp8_gated_linear": LAYERS}.items()
    assert (one["fp8_linear_add"], one["rope_attention"]) == (2 * LAYERS, LAYERS)
    assert (large["add_rms_norm_fp8"], large["act_mul_fp8"]) == (2 * LAYERS - 1, LAYERS)
    assert one.get("rope_angles", 0) == (family == "llama")
    # The error of FP8 inputs, in any range. A lower error means that they were not quantised.
    assert min(mean_errors) > 0.02 and max(mean_errors) < 0.15


@pytest.mark.slow
def test_fp8_weights_that_vllm_pads_stay_with_vllm(model):
    if query_device().capability < 89:
        pytest.skip("the GPU has no FP8")
    directory = model("qwen3", **SHAPE | {"intermediate_size": 104})
    with start_engine(directory, quantization="fp8_per_channel") as llm:
        small = get_matches(llm)[0]
        assert compute_logprob_errors(llm, create_prompts(3), 2).mean() < 0.2
    # Only the down projection has such a dimension.
    assert (small["fp8_gated_linear"], small["fp8_linear_add"]) == (LAYERS, LAYERS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape", "expected"),
    [
        ("llama", {}, DENSE_MATCHES | {"rope_angles": 1}),
        ("qwen2", {"head_dim": 80}, DENSE_MATCHES),  # Biases.
        ("mistral", {"sliding_window": 6, "head_dim": 256}, DENSE_MATCHES),
        ("phi3", {"head_dim": 96, "partial_rotary_factor": 0.75}, DENSE_MATCHES),
        ("glm", {"head_dim": 128}, DENSE_MATCHES),  # Partial and interleaved rotary.
        ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 2.0}, SANDWICH_NORM_MATCHES),
        (
            "gemma3_text",
            {"sliding_window": 6},
            SANDWICH_NORM_MATCHES | {"qk_norm_rope_kv_write": LAYERS},
        ),
        ("granite", SHAPES["granite"], DENSE_MATCHES),
        ("starcoder2", {"head_dim": 48}, {"gelu_linear": LAYERS, "norm_linear": LAYERS, "norm": 1}),
    ],
)
def test_other_architectures_are_fused(model, family, shape, expected):
    # vLLM rejects float16 for Gemma.
    dtype, error_scale = ("bfloat16", 8) if "gemma" in family else ("float16", 1)
    with start_engine(model(family, **SHAPE | shape), dtype=dtype) as llm:
        assert get_matches(llm)[0].items() >= (expected | {"rope_attention": LAYERS}).items()
        assert get_max_error(llm) < MAX_ERROR * error_scale


@pytest.mark.slow
def test_a_model_without_rotary_keeps_vllms_attention(model):
    with start_engine(model("gpt2", **SHAPE)) as llm:
        small = get_matches(llm)[0]
        assert (small["gelu_linear"], small["linear_add"]) == (LAYERS, 2 * LAYERS)
        assert "rope_attention" not in small
        assert get_max_error(llm) < MAX_ERROR


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("bert", {"gelu_linear": LAYERS, "linear_add": 2 * LAYERS, "norm": 2 * LAYERS}),
        ("qwen3", DENSE_MATCHES),
    ],
)
def test_embeddings_match_transformers(tmp_path, family, expected):
    shape = SHAPE | {"num_key_value_heads": 2 * SCALE, "head_dim": 48}
    directory = save_architecture(Architecture(family, family, shape, "embeddings"), tmp_path)
    with start_engine(directory, max_model_len=18, **get_embedding_options()) as llm:
        assert get_matches(llm)[0].items() >= expected.items()
        max_error = max(
            compute_embedding_errors(llm, create_prompts(*n)).max() for n in ([17], *BATCHES[1:])
        )
    assert max_error < MAX_ERROR / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "compilation",
    [{"cudagraph_mode": "NONE"}, {"cudagraph_mode": "PIECEWISE"}, {"splitting_ops": []}],
    ids=str,
)
def test_other_graph_modes_match_transformers(model, compilation):
    with start_engine(model("qwen3", **SHAPE), compilation) as llm:
        assert get_matches(llm)[1]["rope_attention"] == LAYERS
        assert get_max_error(llm, [[3], [5, 1, 9], [2]]) < MAX_ERROR


@pytest.mark.slow
def test_dependent_launch_can_be_turned_off(model):
    settings = {"splice": SETTINGS | {"dependent_launch": False}}
    with start_engine(model("qwen3", **SHAPE), additional_config=settings) as llm:
        assert not Launcher.dependent_launch
        assert get_matches(llm)[0].items() >= (DENSE_MATCHES | {"rope_attention": LAYERS}).items()
        assert get_max_error(llm, [[5, 1, 9]]) < MAX_ERROR
    assert Launcher.dependent_launch


@pytest.mark.slow
def test_reloaded_weights_reach_the_graphs(model):
    with start_engine(model("qwen3", **SHAPE)) as llm:
        assert_serves_after_reload(llm, model("qwen3", seed=1, **SHAPE), MAX_ERROR)


@pytest.mark.slow
def test_a_prefix_cache_hit_on_a_block_that_the_same_step_writes_is_correct(model):
    """The first prompt's last token goes into the next step, beside the second's only new one."""
    (shared,) = create_prompts(17)
    with start_engine(model("qwen3", **SHAPE), max_num_batched_tokens=15) as llm:
        assert compute_logprob_errors(llm, [shared[:16], shared], 2).max() < MAX_ERROR


@pytest.mark.slow
def test_kernels_that_fail_their_self_check_are_replaced(model, monkeypatch, log):
    def ignore_window(inputs, options, softmax, *rest, run=attention.rope_attention):
        run(inputs, options, softmax._replace(window=0), *rest)

    def scale_product(*arguments, describe=matmul.describe_linear):
        return describe(*arguments)._replace(stages=Stages(factor=1.1))

    monkeypatch.setattr(attention, "rope_attention", ignore_window)
    monkeypatch.setattr(matmul, "describe_linear", scale_product)
    with start_engine(model("mistral", **SHAPE, sliding_window=6)) as llm:
        assert "self-check" in get_report(llm)["ranges"][0]["declined"]["rope_attention"]
        assert get_matches(llm)[0] == DENSE_MATCHES | {"rope_kv_write": LAYERS, "rms_norm": 1}
        assert get_max_error(llm) < MAX_ERROR
    assert get_disabled_ops(log) == ["linear", "rope_attention"]


@pytest.mark.slow
def test_settings_can_keep_the_vllm_attention_and_lm_head(model, interpreted):
    settings = {
        "attention_config": {"backend": "FLASH_ATTN"},
        "additional_config": {"splice": SETTINGS | {"disabled_rules": ["linear"]}},
    }
    with start_engine(model("qwen3", **SHAPE), **settings) as llm:
        assert "attention backend" in get_report(llm)["ranges"][0]["declined"]["rope_attention"]
        assert get_max_error(llm, [[3]]) < MAX_ERROR
        if interpreted:
            step = count_launches(llm, interpreted, [1], 2)
            assert step == {"one_token": 4 * LAYERS, "rope_kv_write": LAYERS, "rows": 1}
