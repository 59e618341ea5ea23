"""Stages that are defined outside the plugin run inside its full-step graphs."""

from unittest.mock import patch

import pytest
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

from tests.support.engines import (
    GREEDY,
    create_prompts,
    generate_tokens,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.traffic import CAPTURE_SIZES, drain_engine
from vllm_plugin.steps.full_step import Phase, Stage
from vllm_plugin.steps.graph_manager import StepDescriptor
from vllm_plugin.steps.multi_step import HostOutput
from vllm_plugin.steps.runner import StepRunner
from vllm_plugin.steps.static_sampler import list_sampler_stages

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Feature:
    """A feature with state, a model input and an output of its own, in three stages.

    Attributes:
        logprobs: For each step, the log-probability of each request's sampled token.
    """

    def __init__(self):
        self.step_count = torch.zeros((), dtype=torch.int64, device=DEVICE)
        self.positions = torch.zeros(8, dtype=torch.int64, device=DEVICE)
        self.logprobs_buffer = torch.zeros(8, device=DEVICE)
        self.logprobs = []
        output = HostOutput(self.logprobs_buffer, self.store_logprobs)
        # Not in the order of their phases.
        self.stages = [
            Stage(Phase.SAMPLING, self.compute_logprobs, output),
            Stage(Phase.MODEL_STATE, self.count_step),
            Stage(Phase.INPUTS, self.replace_positions),
        ]

    def replace_positions(self, step):
        """Give the model a copy of the positions, in this feature's buffer."""
        step.model_inputs["positions"] = self.positions[: step.num_reqs].copy_(step.positions)

    def count_step(self, step):
        """Increment `step_count` on the device."""
        self.step_count.add_(1)

    def compute_logprobs(self, step):
        """Write the logprob of each request's sampled token to `logprobs_buffer`."""
        logprobs = step.outputs.logits.float().log_softmax(-1)
        sampled = logprobs.gather(1, step.outputs.sampled_token_ids[:, None])
        self.logprobs_buffer[: step.num_reqs].copy_(sampled[:, 0])

    def store_logprobs(self, output, logprobs):
        """Append the host copy of `logprobs_buffer` to `self.logprobs`."""
        self.logprobs += logprobs.tolist()


@pytest.fixture(scope="module")
def feature():
    """Return the `Feature` whose stages the engine runs."""
    return Feature()


@pytest.fixture(scope="module")
def llm(model, feature):
    """Yield an engine whose full-step graphs include the stages of `feature`."""
    # Not compiled: warmup requires that a compiled model gets the same buffers in every step.
    options = {
        "compilation_config": CAPTURE_SIZES | {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    }
    options["additional_config"] = {"splice": {"in_flight_ms": 10_000}}
    initialize = StepRunner.__init__

    def initialize_with_feature(runner, *args):
        initialize(runner, *args)
        runner.stages += feature.stages

    with (
        patch.object(StepRunner, "__init__", initialize_with_feature),
        open_engine(model("qwen3", num_hidden_layers=2), **options) as llm,
    ):
        yield llm


@torch.inference_mode()
def test_a_replay_alone_runs_an_added_stage(llm, feature):
    generate_tokens(llm, create_prompts(5), 2, GREEDY)
    drain_engine(llm)
    graphs = get_worker(llm).model_runner.cudagraph_manager.graphs
    key = next(key for key in graphs if isinstance(key, StepDescriptor) and key.num_reqs == 1)
    feature.step_count.zero_()
    graphs[key].replay()
    assert feature.step_count.item() == 1


def test_an_added_output_reaches_the_host_for_every_step(llm, feature):
    batch, before = create_prompts(5, 14), get_report(llm)["steps"]
    feature.logprobs.clear()
    with patch("vllm_plugin.steps.step_budget.HOST_MARGIN", 1e6):
        token_ids = generate_tokens(llm, batch, 12, GREEDY, GREEDY)
    after = get_report(llm)["steps"]
    assert 11 == after["whole"] - before["whole"] > after["rounds"] - before["rounds"]

    params = SamplingParams(**GREEDY, max_tokens=12, ignore_eos=True, logprobs=-1)
    outputs = llm.generate([{"prompt_token_ids": p} for p in batch], params, use_tqdm=False)
    for row, (completion,) in enumerate(output.outputs for output in outputs):
        assert list(completion.token_ids) == token_ids[row]
        # The first token comes from the prefill.
        expected = [next(iter(step.values())).logprob for step in completion.logprobs[1:]]
        assert [step[row] for step in feature.logprobs] == pytest.approx(expected, abs=1e-2)


def test_sampler_stages_declare_every_buffer_that_vllm_moves(llm):
    stages = list_sampler_stages(get_worker(llm).model_runner.sampler)
    assert {(stage.state, name) for stage in stages for name in stage.buffers} == {
        (stage.state, name)
        for stage in stages
        for name, value in vars(stage.state).items()
        # Only a speculator reads `draft_temperature`.
        if isinstance(value, UvaBackedTensor) and name != "draft_temperature"
    }
