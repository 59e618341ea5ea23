"""Start engines on the NPU platform, and inspect their outputs, reports and warnings."""

import copy
import logging
import re

import pytest
import torch

from tests.npu.fake_cann import instruments
from tests.support.engines import compute_logprob_errors, create_prompts, get_report, open_engine
from vllm_plugin.log import logger

PIECEWISE_SIZES = {"prefill_cudagraph_capture_token_sizes": [4, 16, 80]}
DECODE_SIZES = {"decode_cudagraph_capture_request_sizes": [2, 8]}
MOE_SHAPE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
MODES = {
    "eager": None,
    "piecewise": {"cudagraph_mode": "PIECEWISE", **PIECEWISE_SIZES},
    "full decode": {"cudagraph_mode": "FULL_DECODE_ONLY", **DECODE_SIZES},
    "both": {"cudagraph_mode": "FULL_AND_PIECEWISE", **PIECEWISE_SIZES, **DECODE_SIZES},
    "no graphs": {"cudagraph_mode": "NONE"},
}
parametrize_modes = pytest.mark.parametrize("mode", ["eager", "piecewise", "full decode"])
needs_fake_cann = pytest.mark.skipif(
    not instruments.is_active(), reason="needs the fake CANN's counters and resource limits"
)
needs_two_npus = pytest.mark.skipif(torch.accelerator.device_count() < 2, reason="needs two NPUs")
# The maximum logprob error in float16, against float32. A wrong sequence length gives more than 1.
TOLERANCE = 0.03


def open_npu_engine(model_directory, mode="both", **options):
    """Return `open_engine`'s context for the entry `mode` of `MODES`, by default in float16."""
    if MODES[mode] is None:
        options["enforce_eager"] = True
    else:
        overrides = options.get("compilation_config", {})
        options["compilation_config"] = copy.deepcopy(MODES[mode]) | overrides
    return open_engine(model_directory, **{"dtype": "float16"} | options)


def compute_workload_error(llm, reference=None):
    """Return the maximum logprob error over prefill, padded decode, new-block and mixed batches.

    When two router logits nearly tie, rounding can select another expert, which changes the
    following steps. For an MoE model this therefore returns the 75th percentile over the steps.
    """
    batches = [70], [5, 1, 9], [127, 2, 2, 2, 2], [2, 300, 140]
    step_errors = torch.cat(
        [compute_logprob_errors(llm, create_prompts(*sizes), 3, reference) for sizes in batches]
    ).amax(1)
    return step_errors.quantile(0.75) if llm.model_config.is_moe else step_errors.max()


def get_matches(report):
    """Return the nonzero match counts by rule, for each compile range."""
    return [
        {rule: count for rule, count in entry["matches"].items() if count}
        for entry in report["ranges"]
    ]


def get_captured_sizes(llm):
    """Return the captured sizes of all compile ranges, in ascending order."""
    return sorted(size for entry in get_report(llm)["ranges"] for size in entry["captured_sizes"])


def count_warnings(log, *values):
    """Return how many of the plugin's warnings contain all of `values`, in that order."""
    pattern = re.compile(".*".join(re.escape(str(value)) for value in values), re.DOTALL)
    return sum(
        bool(pattern.search(message))
        for name, level, message in log.record_tuples
        if (name, level) == (logger.name, logging.WARNING)
    )
