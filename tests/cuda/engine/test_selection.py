"""Kernel selection through real vLLM and the CUDA worker, with timings that favour each side."""

import math
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from vllm.platforms import current_platform

from tests.cuda.engine.interpreted_engine import use_cuda_worker_on_cpu
from tests.kernels.cuda.operands import INTERPRETED
from tests.support.architectures import SHAPES
from tests.support.engines import (
    compute_logprob_errors,
    create_prompts,
    get_build_counts,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.fake_timer import VENDOR_US, FakeTimer
from tests.support.models import VOCAB_SIZE
from tests.support.w8a8 import save_w8a8
from vllm_plugin.cli import tune
from vllm_plugin.compiler.tuning import measurement
from vllm_plugin.compiler.tuning.benchmark import Benchmark
from vllm_plugin.compiler.tuning.selection import DEPENDENT_REASON
from vllm_plugin.devices.cuda.kernel_timer import CudaKernelTimer
from vllm_plugin.devices.cuda.kernels import moe_tilings
from vllm_plugin.devices.cuda.kernels.attention_tilings import MAX_TILE, WIDE_TILE, DecodeTiling
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.devices.cuda.worker import CudaWorker
from vllm_plugin.ops import moe_layer
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.worker import lm_head

LAYERS, HIDDEN, INTERMEDIATE = 2, 96, 112
SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
OPTIONS = {"dtype": "float16", "max_num_batched_tokens": 18, "max_num_seqs": 3, "max_model_len": 96}
DOWN_PROJECTION, LM_HEAD, ATTENTION = (HIDDEN, INTERMEDIATE), (VOCAB_SIZE, HIDDEN), None
FASTER, SLOWER = VENDOR_US / 2, VENDOR_US * 2
MAX_ERROR = 0.02
VENDOR_MATCHES = {"qk_norm_rope_kv_write": LAYERS, "rms_norm": 1}
VENDOR_MATCHES |= {"add_rms_norm": 2 * LAYERS, "silu_mul": LAYERS}


@pytest.fixture(autouse=True, scope="module")
def cuda_worker(interpreted):
    """Without a GPU, run the CUDA worker in the interpreter."""
    with use_cuda_worker_on_cpu() if interpreted else nullcontext():
        yield


def use_timer(timer):
    """Return a context in which CUDA workers have `timer`."""
    create = CudaWorker.create_kernel_set
    return patch.object(CudaWorker, "create_kernel_set", lambda w: replace(create(w), timer=timer))


@contextmanager
def start_engine(directory, cache_directory, timer):
    """Yield an engine that has `timer`."""
    compilation = {"cudagraph_capture_sizes": [1, 4], "cache_dir": str(cache_directory)}
    options = OPTIONS | {"additional_config": {"splice": {"kernel_selection": "measured"}}}
    with use_timer(timer), open_engine(directory, compilation_config=compilation, **options) as llm:
        yield llm


def get_matches(report):
    """Return the match count of each rule that matched, by the last token count of each range."""
    ranges = report["ranges"]
    return {r["end"]: {rule: n for rule, n in r["matches"].items() if n} for r in ranges}


def get_max_error(llm, **options):
    """Return the largest log-probability error of a prefill in each range and of two decodes."""
    batches = create_prompts(18), create_prompts(1), create_prompts(5, 1, 9)
    return max(compute_logprob_errors(llm, batch, 2, **options).max() for batch in batches)


def get_mixed_microseconds(call):
    """Favour the plugin at 1 token, each side for some calls up to 16, and then the vendor."""
    if call.num_tokens == 1:
        # The norm that it lets the next matmul fuse is worth more than it loses.
        return VENDOR_US + 1 if call.weight_shape == DOWN_PROJECTION else FASTER
    if call.weight_shape == ATTENTION:  # It loses more than its layer's matmuls gain.
        return 2 * SLOWER
    is_slower = call.num_tokens > 16 or call.weight_shape in (DOWN_PROJECTION, LM_HEAD)
    return SLOWER if is_slower else FASTER


@pytest.fixture(scope="module")
def cold(model, tmp_path_factory, cuda_worker):
    """Return the results of a first start with mixed timings."""
    directory, cache_directory = model("qwen3", **SHAPE), tmp_path_factory.mktemp("cache")
    with start_engine(directory, cache_directory, FakeTimer(get_mixed_microseconds)) as llm:
        worker = get_worker(llm)
        (processor,) = lm_head.find_processors(worker.get_model())
        weight = lm_head.find_heads(worker.get_model())[0].weight
        reasons = [processor.kernel.get_unsupported_reason(weight[:n], weight) for n in (1, 2, 16)]
        return SimpleNamespace(
            arguments=(directory, cache_directory),
            report=get_report(llm),
            max_error=get_max_error(llm),
            uses_head_kernel=[reason is None for reason in reasons],
            attention_counts=[worker.session.count_matches("rope_attention", n) for n in (1, 2)],
            built_after_ready=get_report(llm)["built_after_ready"],
        )


@pytest.mark.slow
def test_each_call_runs_on_the_faster_side(cold):
    common = {"qk_norm_rope_kv_write": LAYERS, "rms_norm": 1, "gated_linear": LAYERS}
    assert get_matches(cold.report) == {
        1: common | {"norm_linear": LAYERS, "linear_add": 2 * LAYERS, "rope_attention": LAYERS},
        # Without the down projection's residual addition, the next norm is not fused either.
        16: common | {"linear_add": LAYERS, "add_rms_norm": LAYERS},
        18: VENDOR_MATCHES,
    }
    assert cold.uses_head_kernel == [True, False, False]
    assert cold.attention_counts == [LAYERS, 0]


@pytest.mark.slow
def test_logprobs_match_transformers(cold):
    assert cold.max_error < MAX_ERROR
    assert cold.built_after_ready == {}


@pytest.mark.slow
def test_the_report_has_the_timings(cold):
    declined = cold.report["ranges"][1]["declined"]
    assert declined["linear_add"].startswith("timing: 20.0 us against 10.0 us for cuBLAS")
    assert declined["rope_attention"].startswith("timing: 40.0 us against 10.0 us for Flash")
    choices = cold.report["kernel_selection"]["choices"]
    (head,) = (c for c in choices if c["model"] == "LM head" and c["start"] == 2)
    assert (head["selected"], head["shape"]) == ("vendor", f"{VOCAB_SIZE}x{HIDDEN}")
    times = {"plugin_us": SLOWER, "vendor_us": VENDOR_US}
    assert head["timings"] == [{"case": "batch 2"} | times, {"case": "batch 16"} | times]
    assert all(choice["timings"] for choice in choices)


@pytest.mark.slow
def test_a_warm_start_times_nothing_and_chooses_the_same(cold):
    timer = FakeTimer(lambda call: FASTER)
    with start_engine(*cold.arguments, timer) as llm:
        report = get_report(llm)
    assert timer.calls == []
    assert report["kernel_selection"] == cold.report["kernel_selection"] | {
        "timed": 0,
        "seconds": 0,
    }
    assert report["ranges"] == cold.report["ranges"]
    assert get_build_counts(report) == (0, 0)
    assert not {"fuse", "tuning"} & report["seconds"].keys()


@pytest.mark.slow
@pytest.mark.parametrize("is_fp8", [False, True], ids=["float16", "fp8"])
def test_ranges_in_which_every_kernel_loses_are_merged(model, tmp_path, is_fp8):
    directory, options, expected = model("qwen3", **SHAPE), {}, VENDOR_MATCHES
    if is_fp8:
        if query_device().capability < 89:
            pytest.skip("the GPU has no FP8")
        directory, options["reference"] = save_w8a8(directory, tmp_path, False, True, FP8_DTYPE)
        expected = {"qk_norm_rope_kv_write": LAYERS, "act_mul_fp8": LAYERS}
    with start_engine(directory, tmp_path / "cache", FakeTimer(lambda call: SLOWER)) as llm:
        report = get_report(llm)
        (matches,) = get_matches(report).values()
        assert matches.items() >= expected.items()
        assert not any("linear" in rule or "attention" in rule for rule in matches)
        assert all(choice["timings"] for choice in report["kernel_selection"]["choices"])
        assert get_max_error(llm, **options) < (0.5 if is_fp8 else MAX_ERROR)


@pytest.mark.slow
@pytest.mark.parametrize("field", ["num_stages", "loop_tile"])
def test_a_start_tiling_of_attention_serves_if_it_is_the_fastest(model, tmp_path, field):
    if query_device().capability != 90:
        pytest.skip("only Hopper has the wide tile")

    def is_expected(tiling):
        tiling = DecodeTiling(*tiling)
        return tiling.tile == WIDE_TILE and getattr(tiling, field) in (1, MAX_TILE)

    def get_microseconds(call):
        return FASTER if call.tiling and is_expected(call.tiling) else SLOWER

    with start_engine(model("qwen3", **SHAPE), tmp_path, FakeTimer(get_microseconds)) as llm:
        assert get_max_error(llm) < MAX_ERROR
        report = get_report(llm)
    used = [c for c in report["kernel_selection"]["choices"] if c["selected"] == "plugin"]
    assert [(c["op"], c["end"]) for c in used] == [("rope_attention", 1), ("rope_attention", 16)]
    assert all(is_expected(choice["tiling"]) for choice in used)
    assert get_matches(report)[16]["rope_attention"] == LAYERS
    assert report["built_after_ready"] == {}


@pytest.mark.slow
def test_moe_layers_run_on_the_faster_side(model, tmp_path, interpreted):
    expert_count = SHAPES["qwen3_moe"]["num_experts"]

    def get_microseconds(call):
        # The MoE kernel's second argument is the router's logits.
        is_moe = call.weight_shape == (call.num_tokens, expert_count)
        return SLOWER if is_moe and call.num_tokens > 1 else FASTER

    directory = model("qwen3_moe", **SHAPES["qwen3_moe"] | SHAPE | {"moe_intermediate_size": 32})
    with (
        patch.dict(moe_layer.ROW_ORDERS, {"OOT": (0, False)} if interpreted else {}),
        start_engine(directory, tmp_path, FakeTimer(get_microseconds)) as llm,
    ):
        report = get_report(llm)
        assert all(choice["timings"] for choice in report["kernel_selection"]["choices"])
        matches = get_matches(report)
        assert [matches[end].get("moe_add", 0) for end in (1, 16)] == [LAYERS, 0]
        assert "moe" not in matches[16] and matches[16]["rope_attention"] == LAYERS
        assert report["ranges"][1]["declined"]["moe_add"].startswith("timing: 20.0 us")
        assert get_max_error(llm) < MAX_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_next_start_uses_what_the_command_tuned(model, tmp_path, splice, monkeypatch, family):
    def get_microseconds(call):
        if call.weight_shape == ATTENTION:
            return 4 * SLOWER
        return FASTER if call.tiling else SLOWER

    moe_shape = SHAPES["qwen3_moe"] | {"moe_intermediate_size": 32} if family == "qwen3_moe" else {}
    directory = model(family, **moe_shape | SHAPE)
    monkeypatch.setitem(moe_layer.ROW_ORDERS, "OOT", (0, False))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    flags += ["--skip-tokenizer-init", "--kv-cache-memory-bytes=33554432"]
    flags += ["--gpu-memory-utilization=0.05", f"-cc.cache_dir={tmp_path}"]
    flags += ["-cc.cudagraph_capture_sizes=[1,4]"]
    list_tilings = Benchmark.list_tilings
    monkeypatch.setattr(Benchmark, "list_tilings", lambda each: list_tilings(each)[:1])
    monkeypatch.setattr(tune, "call_in_subprocess", lambda run, *args, verbose: (run(*args), ""))
    monkeypatch.setattr(type(current_platform), "has_kernel_timer", True)
    with use_timer(FakeTimer(get_microseconds)):
        tuned = splice("tune", directory, *flags, "--time-limit=9000", "--json").data
    assert (tuned["tried_tilings"], tuned["untried_tilings"]) == (len(tuned["choices"]), 0)
    for choice in tuned["choices"]:
        is_matmul = choice["op"] != "rope_attention"
        assert (choice["tiling"] is not None) == is_matmul
        if choice["reason"] == DEPENDENT_REASON:  # `moe_decode` adds the residual up to 16 tokens.
            assert (family, choice["op"], choice["start"]) == ("qwen3_moe", "norm_linear", 17)
        else:
            assert (choice["selected"] == "plugin") == is_matmul
    timer = FakeTimer(lambda call: SLOWER)
    moe_choices = [choice for choice in tuned["choices"] if choice["op"] == "moe_decode"]
    with (
        patch.object(moe_tilings, "plan_matmuls", wraps=moe_tilings.plan_matmuls) as plan_matmuls,
        start_engine(directory, tmp_path, timer) as llm,
    ):
        assert get_report(llm)["kernel_selection"]["choices"] == tuned["choices"]
        assert timer.calls == []
        assert get_max_error(llm) < MAX_ERROR
        used_tilings = {call.args[-1] for call in plan_matmuls.call_args_list}
        assert used_tilings == {tuple(choice["tiling"]) for choice in moe_choices}
        assert bool(moe_choices) == bool(moe_shape)


@pytest.mark.skipif(INTERPRETED, reason="it needs a GPU")
def test_the_gpus_own_timer_times_every_call(model, tmp_path, monkeypatch):
    monkeypatch.setattr(measurement, "TIMEOUT_SECONDS", math.inf)
    with start_engine(model("qwen3", **SHAPE), tmp_path, CudaKernelTimer()) as llm:
        choices = get_report(llm)["kernel_selection"]["choices"]
        assert choices and [choice["reason"] for choice in choices if not choice["timings"]] == []
        assert get_max_error(llm) < MAX_ERROR
