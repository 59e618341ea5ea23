"""LoRA adapters on the NPU, against Transformers with PEFT."""

import pytest

from tests.npu.fake_cann import instruments
from tests.npu.serving import TOLERANCE, needs_fake_cann, open_npu_engine
from tests.support.engines import create_prompts, get_report
from tests.support.lora import (
    LORA_OPTIONS,
    assert_batch_matches_peft,
    assert_serves_adapters,
    generate_with_adapters,
    get_matches_by_variant,
    save_adapters,
)

pytestmark = pytest.mark.slow
SIZES = {
    "prefill_cudagraph_capture_token_sizes": [16],
    "decode_cudagraph_capture_request_sizes": [4],
}


@pytest.fixture(scope="module")
def model_directory(model):
    """Return the directory of a Qwen3 with two layers."""
    return model("qwen3", num_hidden_layers=2)


@pytest.fixture(scope="module")
def adapters(model_directory, tmp_path_factory):
    """Return the adapters by name."""
    return save_adapters(model_directory, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def llm(model_directory):
    """Yield an engine with piecewise and full graphs, and two slots."""
    with open_npu_engine(model_directory, compilation_config=SIZES, **LORA_OPTIONS) as llm:
        yield llm


def test_adapters_match_peft(llm, adapters):
    assert_serves_adapters(llm, adapters, TOLERANCE)
    assert_batch_matches_peft(llm, [*adapters.values(), None] * 2, [3, 130] * 4, 3, TOLERANCE)


def test_adapters_prevent_no_fusion(llm):
    base, lora = get_matches_by_variant(llm)
    assert base == lora and base[0]["silu_mul"] == 2
    assert get_report(llm)["steps"]["self_check_error"] is None


@needs_fake_cann
def test_a_step_with_adapters_is_one_replay(llm, adapters):
    batch, counts = [adapters["linear"], None], []
    generate_with_adapters(llm, create_prompts(3, 4), batch, 1)  # This loads the adapter.
    for new_tokens in 2, 5:
        with instruments.capture_activity() as activity:
            generate_with_adapters(llm, create_prompts(3, 4), batch, new_tokens)
        counts.append(activity.host_calls.count("graph replay"))
    assert counts[1] - counts[0] == 3
