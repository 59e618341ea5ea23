"""Full steps of a model that vLLM does not compile, whose Python a CPU graph calls again."""

import pytest

from tests.support.engines import assert_greedy_decoding, create_prompts, get_report, open_engine
from tests.support.marks import cpu_only
from tests.support.traffic import count_steps

# Below `max_model_len`, so that the forward pass reads the largest position on the host.
DYNAMIC_ROPE = {
    "max_position_embeddings": 32,
    "rope_parameters": {"rope_type": "dynamic", "factor": 16.0, "rope_theta": 10000.0},
}


@cpu_only
@pytest.mark.slow
def test_dynamic_rope_ignores_the_positions_of_padding_rows(model):
    with open_engine(model("llama", **DYNAMIC_ROPE)) as llm:
        # As a late chunk of a long prompt leaves them.
        llm.collective_rpc(lambda worker: worker.model_runner.input_buffers.positions.fill_(300))
        with count_steps(llm) as counts:
            assert_greedy_decoding(llm, create_prompts(1, 1, 1), 24)
        assert (get_report(llm)["traces"], counts["whole"]) == (0, 23)
