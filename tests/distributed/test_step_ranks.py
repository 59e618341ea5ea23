"""Tensor-parallel ranks agree on full-step graphs and on capture when only one of them differs."""

from tests.engine.steps import updates
from tests.support.engines import (
    assert_greedy_decoding,
    create_prompts,
    generate_tokens,
    open_engine,
)
from vllm_plugin.devices.cpu.worker import CpuWorker
from vllm_plugin.steps.fallback import FallbackReason


class FailingGraphWorker(CpuWorker):
    """On the last rank, a step graph raises before its first all-reduce."""

    def warm_up_model(self):
        """Make `map_slots` raise on the last rank after capture, and warm up."""
        runner, map_slots = self.model_runner, self.model_runner.map_slots

        def map_slots_or_raise(*args):
            if self.rank and runner.cudagraph_manager._graphs_captured:
                raise RuntimeError("the launch failed")
            map_slots(*args)

        runner.map_slots = map_slots_or_raise
        return super().warm_up_model()


def test_a_graph_that_fails_on_one_rank_is_disabled_on_all(model):
    options = {"tensor_parallel_size": 2, "worker_cls": f"{__name__}.FailingGraphWorker"}
    with open_engine(model("qwen3", num_hidden_layers=2), **options) as llm:
        assert_greedy_decoding(llm, create_prompts(5, 3, 9), 6)
        first, second = (report["steps"] for report in llm.collective_rpc("compile_report"))
    assert first == second
    assert "the launch failed" in first["self_check_error"]
    assert first["ordinary"] == {FallbackReason.SELF_CHECK_FAILED: 6}


class LastRankUpdates:
    """A worker extension whose updates apply only to the last of two ranks."""

    def move_weights(self):
        """Move every weight to a new address."""
        if self.rank:
            updates.move_every_tensor(self.get_model())

    def add_hook(self):
        """Register a forward hook on the logits processor."""
        if self.rank:
            self.get_model().logits_processor.register_forward_hook(lambda *args: None)


def test_a_model_update_on_one_rank_applies_to_all(model):
    options = {"tensor_parallel_size": 2, "worker_extension_cls": f"{__name__}.LastRankUpdates"}
    with open_engine(model("qwen3", num_hidden_layers=2), **options) as llm:
        llm.collective_rpc("move_weights")
        assert_greedy_decoding(llm, create_prompts(5, 3), 6)
        llm.collective_rpc("add_hook")
        generate_tokens(llm, create_prompts(*[2] * 7), 4)
        first, second = llm.collective_rpc("compile_report")
    assert first["steps"] == second["steps"]
    assert (first["recaptures"], second["recaptures"], first["steps"]["whole"]) == (1, 1, 5)
    assert first["steps"]["ordinary"] == {FallbackReason.PREFILL: 1, FallbackReason.CHANGED_CODE: 4}
