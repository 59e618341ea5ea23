"""A failed self-check also disables a kernel for its callers outside the compiled graph."""

import subprocess
import sys

import pytest
import torch
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from tests.support.engines import (
    assert_serves_correctly,
    get_disabled_ops,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.models import SHAPE, VOCAB_SIZE
from vllm_plugin.devices.cpu import kernels
from vllm_plugin.worker import lm_head

cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces the CPU's kernels")
MOE = {"moe_intermediate_size": 48, "num_experts": 6, "num_experts_per_tok": 2}


def get_lm_head_kernel(llm):
    """Return the LM head's kernel, or None if it uses vLLM's matmul."""
    return get_worker(llm).get_model().logits_processor.kernel


def break_linear(monkeypatch, is_wrong):
    """Make the `linear` kernel incorrect where `is_wrong(x, weight)`."""

    def run_broken_linear(x, weight, bias, correct=kernels.linear):
        return correct(x, weight, bias) + is_wrong(x, weight)

    monkeypatch.setattr(kernels, "linear", run_broken_linear)


@cpu_only
def test_layers_and_lm_head_fall_back_inside_graphs(model, monkeypatch, log):
    """`linear` is correct for the LM head, which must still fall back if it fails in the graph."""
    break_linear(monkeypatch, lambda x, weight: len(weight) != VOCAB_SIZE)
    monkeypatch.setattr(kernels, "paged_attention", lambda *args: args[8].zero_())
    monkeypatch.setattr(kernels, "kv_write", lambda *args: None)
    monkeypatch.setattr(kernels, "experts", lambda x, *args: 1 / 0)
    # The fused KV write would replace the layer's own.
    rules = ["qk_norm_rope_kv_write", "rope_kv_write"]
    settings = {"splice": {"disabled_rules": rules}}
    with open_engine(
        model("qwen3_moe", num_hidden_layers=2, **MOE), additional_config=settings
    ) as llm:
        assert get_disabled_ops(log) == ["experts", "kv_write", "linear", "paged_attention"]
        assert get_lm_head_kernel(llm) is None
        assert_serves_correctly(llm)
        assert get_report(llm)["steps"]["whole"] > 0


@cpu_only
@pytest.mark.parametrize("enforce_eager", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_matmul_that_is_wrong_above_its_tile_in_the_lm_head_is_disabled(
    model, monkeypatch, log, enforce_eager
):
    monkeypatch.setattr(kernels, "get_matmul_token_limit", lambda dtype: None)
    break_linear(monkeypatch, lambda x, w: len(x) > 512 and w.shape[1] == SHAPE["hidden_size"])
    with open_engine(model("qwen3"), enforce_eager=enforce_eager) as llm:
        assert get_disabled_ops(log) == ["linear"]
        assert get_lm_head_kernel(llm) is None
        if not enforce_eager:
            assert get_report(llm)["ranges"][0]["declined"]["linear"].startswith("self-check")
        assert_serves_correctly(llm)


class OtherLogitsProcessor(LogitsProcessor):
    """The logits processor of another plugin."""


def test_the_logits_processor_of_another_plugin_is_kept(monkeypatch, log):
    monkeypatch.setitem(op_registry_oot, "LogitsProcessor", OtherLogitsProcessor)
    lm_head.register_logits_processor()
    assert op_registry_oot["LogitsProcessor"] is OtherLogitsProcessor
    assert OtherLogitsProcessor.__name__ in log.text


@pytest.mark.slow
def test_importing_the_lm_head_registers_nothing():
    code = (
        "import vllm_plugin.worker.lm_head\n"
        "from vllm.model_executor.custom_op import op_registry_oot\n"
        "assert 'LogitsProcessor' not in op_registry_oot"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
