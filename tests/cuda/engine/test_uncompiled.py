"""A model that vLLM does not compile keeps full steps, the fused sampler and the LM head."""

import pytest
from vllm.compilation.decorators import IGNORE_COMPILE_KEY
from vllm.model_executor.models.qwen3 import Qwen3Model

from tests.cuda.engine import test_steps
from tests.cuda.engine.test_steps import BATCHES, NEW_TOKENS, SAMPLER_KERNELS
from tests.support.engines import assert_greedy_decoding, create_prompts, get_report, get_worker
from tests.support.traffic import count_steps
from vllm_plugin.steps.fallback import FallbackReason


@pytest.mark.slow
@pytest.mark.parametrize("is_breakable", [True, False], ids=["breakable", "no compile support"])
def test_an_uncompiled_model_takes_full_steps(model, interpreted, monkeypatch, is_breakable):
    if is_breakable:
        monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    else:
        monkeypatch.setattr(Qwen3Model, IGNORE_COMPILE_KEY, True)
    if interpreted:  # Breakable piecewise graphs need CUDA's streams.
        monkeypatch.setitem(test_steps.CAPTURE_SIZES, "cudagraph_mode", "FULL_DECODE_ONLY")
    with test_steps.start_engine(model, interpreted) as llm:
        with count_steps(llm) as counts:
            actual = test_steps.generate_results(llm, BATCHES["filters"])
            assert_greedy_decoding(llm, create_prompts(14, 1, 5), 4, tolerance=0.02)
        assert counts == {FallbackReason.PREFILL: 2, "whole": NEW_TOKENS - 1 + 3}
        if interpreted:
            assert interpreted.launches[-4:] == ["_lm_head_kernel", *SAMPLER_KERNELS]
        with test_steps.use_vllm_sampler():
            expected = test_steps.generate_results(llm, BATCHES["filters"])
        test_steps.assert_results_match(actual, expected)
        report, served = get_report(llm), get_worker(llm).get_model()
        assert served.logits_processor.can_run_kernel(served.lm_head, served.lm_head.weight[:1])
    assert report["pipeline"] == ("vllm" if is_breakable else "splice")
    assert (report["traces"], report["steps"]["sampler"]) == (0, "splice")
