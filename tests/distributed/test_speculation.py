"""Speculative decoding on two CPU ranks."""

import pytest

from tests.support.drafts import save_speculative_models
from tests.support.engines import open_engine
from tests.support.speculation import assert_greedy_speculation


@pytest.mark.slow
@pytest.mark.parametrize("option", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_the_output_equals_that_without_speculation(tmp_path, option):
    target, speculative_config = save_speculative_models(tmp_path, "draft_model")
    graphs = {"decode_cudagraph_capture_request_sizes": [4]}
    options = {option: 2, "speculative_config": speculative_config, "compilation_config": graphs}
    with open_engine(target, disable_log_stats=False, **options) as llm:
        assert_greedy_speculation(llm, (5, 30, 1), 16)
