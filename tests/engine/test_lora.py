"""LoRA adapters that PEFT wrote, through real vLLM on the detected device."""

import shutil

import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.support.engines import create_prompts, get_report, open_engine
from tests.support.lora import (
    DAMAGES,
    LORA_OPTIONS,
    assert_batch_matches_peft,
    assert_output_matches_peft,
    assert_serves_adapters,
    generate_with_adapters,
    save_adapters,
    save_damaged_adapter,
)
from tests.support.marks import cpu_only

pytestmark = cpu_only
OPTIONS = LORA_OPTIONS | {"compilation_config": {"cudagraph_capture_sizes": [1, 4]}}
TOLERANCE = 5e-3


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    """Return the adapters of a small Qwen3, by name."""
    return save_adapters(model("qwen3"), tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def llm(model):
    """Yield a Qwen3 engine with two slots."""
    with open_engine(model("qwen3"), **OPTIONS) as llm:
        yield llm


def test_adapters_match_peft(llm, adapters):
    assert_serves_adapters(llm, adapters)


def test_more_adapters_than_slots_take_turns(llm, adapters):
    batch = [*adapters.values(), None] * 3
    assert_batch_matches_peft(llm, batch, [3, 40, 300, 7] * 3, new_tokens=6)


def test_adapters_change_between_the_steps_of_a_request(llm, adapters):
    engine, (running, *others) = llm.llm_engine, adapters.values()
    params = SamplingParams(temperature=0, max_tokens=80, ignore_eos=True, logprobs=2)
    prompt = {"prompt_token_ids": create_prompts(4)[0]}
    engine.add_request("running", prompt, params, lora_request=running)
    changes = [lambda: engine.remove_lora(running.lora_int_id)]
    changes += [lambda: [engine.add_lora(other) for other in others]] * 2
    while engine.has_unfinished_requests():
        outputs = engine.step()
        if outputs and changes:
            changes.pop()()
    assert not changes
    assert_output_matches_peft(llm.model_config.model, running, outputs[0], TOLERANCE)


def test_the_prefix_cache_keeps_adapters_apart(llm, adapters):
    prompts = create_prompts(70, seed=7)
    for adapter in None, adapters["linear"], adapters["partial"]:
        for expected_count in 0, 64:
            (output,) = generate_with_adapters(llm, prompts, [adapter], 2, logprobs=5)
            assert output.num_cached_tokens == expected_count
            assert_output_matches_peft(llm.model_config.model, adapter, output, TOLERANCE)


@pytest.mark.parametrize("reload", ["in place", "after removal", "new id"])
def test_new_weights_at_one_path_get_new_prefixes(llm, adapters, tmp_path, reload):
    engine, prompts = llm.llm_engine, create_prompts(70, seed=8)
    path, lora_id = str(tmp_path / "adapter"), 100 + 10 * len(reload)
    shutil.copytree(adapters["partial"].lora_path, path)
    generate_with_adapters(llm, prompts, [LoRARequest(reload, lora_id, path)], 1)
    shutil.copytree(adapters["linear"].lora_path, path, dirs_exist_ok=True)
    if reload == "in place":
        engine.add_lora(LoRARequest(reload, lora_id, path, load_inplace=True))
    elif reload == "after removal":
        engine.remove_lora(lora_id)
    replaced = LoRARequest(reload, lora_id + (reload == "new id"), path)
    (output,) = generate_with_adapters(llm, prompts, [replaced], 2, logprobs=5)
    assert_output_matches_peft(llm.model_config.model, adapters["linear"], output, TOLERANCE)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_adapter_fails_only_its_requests(llm, adapters, tmp_path, damage):
    valid, path = adapters["linear"], tmp_path / "adapter"
    expected_text = save_damaged_adapter(valid, path, damage)
    damaged = LoRARequest(damage, 1000 + list(DAMAGES).index(damage), str(path))
    prompts, batch = create_prompts(70, 3, 2), [damaged, valid, None]
    failed, *others = generate_with_adapters(llm, prompts, batch, 2, logprobs=5)
    assert (failed.outputs[0].finish_reason, list(failed.outputs[0].token_ids)) == ("error", [])
    assert expected_text in failed.outputs[0].stop_reason
    for adapter, output in zip(batch[1:], others, strict=True):
        assert_output_matches_peft(llm.model_config.model, adapter, output, TOLERANCE)

    # The failed step wrote the base model's keys and values, which must not be reused.
    shutil.copytree(valid.lora_path, path, dirs_exist_ok=True)
    (repaired,) = generate_with_adapters(llm, prompts[:1], [damaged], 2, logprobs=5)
    assert_output_matches_peft(llm.model_config.model, valid, repaired, TOLERANCE)


def test_a_running_request_fails_if_its_evicted_adapter_is_gone(llm, adapters, tmp_path):
    engine, path = llm.llm_engine, tmp_path / "adapter"
    shutil.copytree(adapters["linear"].lora_path, path)
    params = SamplingParams(temperature=0, max_tokens=80, ignore_eos=True)
    prompt, adapter = {"prompt_token_ids": [5, 6]}, LoRARequest("deleted", 2000, str(path))
    engine.add_request("deleted", prompt, params, lora_request=adapter)
    engine.add_request("base", prompt, params)
    while not engine.step():
        pass
    shutil.rmtree(path)
    engine.remove_lora(adapter.lora_int_id)
    finished = {}
    while engine.has_unfinished_requests():
        finished |= {output.request_id: output for output in engine.step() if output.finished}
    assert finished["deleted"].outputs[0].finish_reason == "error"
    assert_output_matches_peft(llm.model_config.model, None, finished["base"], TOLERANCE)


def test_graphs_are_captured_again_when_a_weight_moves(llm, adapters):
    def move_weight(model):
        weight = model.model.layers[0].mlp.down_proj.weight
        weight.data = weight.data.clone()

    llm.apply_model(move_weight)
    assert assert_batch_matches_peft(llm, [adapters["linear"], None], [3, 4]) == 3
    assert get_report(llm)["recaptures"] == 1
