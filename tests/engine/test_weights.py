"""Weight updates in a running engine reach its kernels and its graphs."""

import multiprocessing
from functools import partial
from unittest.mock import patch

import pytest
import torch
from vllm import SamplingParams

from tests.engine.steps import updates
from tests.support.architectures import SHAPES
from tests.support.engines import (
    GREEDY,
    assert_serves_after_reload,
    assert_serves_correctly,
    create_prompts,
    generate_tokens,
    get_report,
    get_worker,
    open_engine,
)
from tests.support.traffic import CAPTURE_SIZES, drain_engine
from vllm_plugin.capture.weights import WeightAddresses
from vllm_plugin.steps.fallback import FallbackReason
from vllm_plugin.worker.model_updates import ModelUpdateMonitor


@pytest.mark.parametrize(
    "family", ["gemma3_text", pytest.param("qwen3_moe", marks=pytest.mark.slow)]
)
def test_reload_weights_needs_no_recapture(model, family):
    with open_engine(model(family, **SHAPES[family])) as llm:
        assert_serves_after_reload(llm, model(family, seed=1, **SHAPES[family]))
        report = get_report(llm)
    # vLLM reloads in place.
    assert (report["recaptures"], set(report["steps"]["ordinary"])) == (0, {FallbackReason.PREFILL})


class WeightExtension:
    """A worker extension, as RL frameworks use to update weights."""

    def replace_weight(self):
        """Negate one weight, into new storage."""
        updates.negate_into_new_storage(self.model_runner.model)


def generate_greedily(llm):
    """Return the tokens of a batch whose prefill and decode steps all replay graphs."""
    tokens = generate_tokens(llm, create_prompts(9, 4), 6, GREEDY, GREEDY)
    drain_engine(llm)
    return tokens


def assert_update_is_served(llm, update, name=updates.WEIGHT_NAME):
    """Negate the weight `name` in place, and assert that `update` causes one recapture.

    `update` must negate the weight again, into a new address.
    """
    expected, before = generate_greedily(llm), get_report(llm)
    llm.apply_model(partial(updates.negate_in_place, name=name))
    assert generate_greedily(llm) != expected
    assert get_report(llm)["recaptures"] == before["recaptures"]
    update()
    assert generate_greedily(llm) == expected
    after = get_report(llm)
    assert after["recaptures"] == before["recaptures"] + 1
    assert after["steps"]["whole"] - before["steps"]["whole"] == 10 * bool(before["steps"]["whole"])
    assert after["built_after_ready"] == {}


class TestReplacedWeights:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        """Yield an engine with `WeightExtension` and without prefix caching."""
        options = {"enable_prefix_caching": False, "compilation_config": dict(CAPTURE_SIZES)}
        options["worker_extension_cls"] = f"{__name__}.WeightExtension"
        with open_engine(model("qwen3", num_hidden_layers=2), **options) as llm:
            yield llm

    @pytest.mark.parametrize("name", [updates.WEIGHT_NAME, "lm_head.weight"])
    @pytest.mark.parametrize(
        "update", [updates.negate_into_new_storage, updates.negate_into_new_parameter]
    )
    def test_a_replacement_through_apply_model_is_served(self, llm, update, name):
        assert_update_is_served(llm, lambda: llm.apply_model(partial(update, name=name)), name)

    def test_a_weight_with_other_strides_is_served(self, llm):
        assert_update_is_served(llm, lambda: llm.apply_model(updates.negate_into_other_strides))

    def test_a_replacement_by_a_worker_extension_is_served(self, llm):
        assert_update_is_served(llm, lambda: llm.collective_rpc("replace_weight"))

    def test_a_replacement_without_an_rpc_is_served(self, llm):
        model = get_worker(llm).get_model()
        expected, recaptures = generate_greedily(llm), get_report(llm)["recaptures"]
        updates.move_every_tensor(model)
        assert generate_greedily(llm) == expected
        assert get_report(llm)["recaptures"] == recaptures + 1

    @pytest.mark.parametrize(("process", "check_count"), [("MainProcess", 1), ("EngineCore", 0)])
    def test_a_new_batch_reads_addresses_only_in_the_users_process(
        self, llm, monkeypatch, process, check_count
    ):
        monkeypatch.setattr(multiprocessing.current_process(), "name", process)
        worker = get_worker(llm).worker
        monkeypatch.setattr(worker, "_update_monitor", ModelUpdateMonitor(worker))
        with patch.object(WeightAddresses, "may_have_moved", return_value=False) as check:
            generate_greedily(llm)
        assert check.call_count == check_count

    def test_running_requests_are_unaffected_by_a_recapture(self, llm):
        params = SamplingParams(max_tokens=70, ignore_eos=True, seed=1, frequency_penalty=1)
        batch, recaptures = create_prompts(9, 14), get_report(llm)["recaptures"]
        model = get_worker(llm).get_model()

        def move_weights():
            # Use an earlier reference to the model, and wait for the steps in flight.
            torch.accelerator.synchronize()
            llm.collective_rpc(lambda worker: updates.move_every_tensor(model))

        expected = updates.generate_with_update(llm, batch, params, lambda: None)
        assert updates.generate_with_update(llm, batch, params, move_weights) == expected
        assert get_report(llm)["recaptures"] == recaptures + 1

    def test_weights_may_be_offloaded_between_calls(self, llm):
        parameter = get_worker(llm).get_model().get_parameter(updates.WEIGHT_NAME)
        expected, saved = generate_greedily(llm), parameter.data.clone()
        llm.collective_rpc(lambda worker: setattr(parameter, "data", saved.new_empty(0)))
        llm.collective_rpc(lambda worker: setattr(parameter, "data", saved))
        assert generate_greedily(llm) == expected
        assert_serves_correctly(llm)

    def test_a_hook_on_the_model_is_not_captured(self, llm):
        model, expected = get_worker(llm).get_model(), generate_greedily(llm)
        with model.register_forward_hook(lambda module, args, output: -output):
            llm.apply_model(updates.move_every_tensor)
            assert generate_greedily(llm) != expected
        before = get_report(llm)["steps"]["whole"]
        assert generate_greedily(llm) == expected
        assert get_report(llm)["steps"]["whole"] - before == 5

    def test_replaced_logits_are_not_captured(self, llm):
        model, expected = get_worker(llm).get_model(), generate_greedily(llm)
        llm.apply_model(updates.mask_logits)
        llm.apply_model(updates.move_every_tensor)
        assert max(map(max, generate_greedily(llm))) < 16
        del model.compute_logits
        assert generate_greedily(llm) == expected

    def test_another_dtype_is_an_error_that_names_the_parameter(self, llm):
        parameter = get_worker(llm).get_model().get_parameter(updates.WEIGHT_NAME)
        parameter.data = parameter.data.half()
        with pytest.raises(RuntimeError, match=f"{updates.WEIGHT_NAME} .*float32.*float16"):
            generate_greedily(llm)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [2, 16]}),
        pytest.param("qwen3_moe", {}, marks=pytest.mark.slow),
    ],
    ids=["piecewise", "MoE"],
)
def test_piecewise_and_moe_graphs_are_recaptured(model, family, settings):
    with open_engine(model(family, **SHAPES.get(family, {})), compilation_config=settings) as llm:
        llm.apply_model(updates.move_every_tensor)
        assert_serves_correctly(llm)
        assert get_report(llm)["recaptures"] == 1
