"""Packed copies of the weights, through real vLLM and the CUDA worker."""

from unittest.mock import patch

import pytest
import torch

from tests.cuda.engine.test_models import SETTINGS, SHAPE, cuda_worker, start_engine  # noqa: F401
from tests.support.engines import create_prompts, generate_logprobs, get_report
from vllm_plugin.devices.cuda import packing
from vllm_plugin.devices.cuda.kernels.packed_weights import packed_copies

pytestmark = pytest.mark.slow


def scale_weights(model):
    """Change each MLP's output projection in place."""
    for name, parameter in model.named_parameters():
        if "down_proj" in name:
            parameter.data.mul_(-2)


def get_logprobs(llm):
    """Return all logprobs of a prefill and two one-token steps."""
    return generate_logprobs(llm, create_prompts(5))[0][1].tolist()


def collect_logprobs(directory, pack_weights):
    """Return the report's `packing`, and the logprobs before and after an update in place."""
    settings = {"splice": SETTINGS | {"pack_weights": pack_weights}}
    options = {"dtype": "bfloat16", "additional_config": settings, "enable_prefix_caching": False}
    with start_engine(directory, **options) as llm:
        before = get_logprobs(llm)
        llm.apply_model(scale_weights)
        after = get_logprobs(llm)
        report = get_report(llm)
        assert report["compiles_after_ready"] == report["recaptures"] == 0
        if pack_weights:
            with torch.inference_mode():
                for copy in packed_copies.values():
                    copy.words[:, 1] = 0
            assert get_logprobs(llm) != after
    return report["packing"], before, after


def test_packing_changes_no_bit_and_follows_a_weight_update(model):
    directory = model("llama", **SHAPE)
    with patch.object(packing, "MIN_WEIGHT_BYTES", 0):
        unpacked, *expected = collect_logprobs(directory, False)
        packed, *actual = collect_logprobs(directory, True)
    assert unpacked["weights"] == 0 and unpacked["disabled_reason"]
    assert packed["weights"] == 4 * SHAPE["num_hidden_layers"] and not packed["disabled_reason"]
    assert actual == expected and expected[0] != expected[1]
    assert not packed_copies
