"""LoRA together with other features on the CPU. `test_feature_pairs.py` has more pairs."""

import pytest
from vllm.sampling_params import StructuredOutputsParams

from tests.support import constraints
from tests.support.architectures import SHAPES
from tests.support.drafts import save_speculative_models
from tests.support.engines import create_prompts, get_report, get_worker, open_engine
from tests.support.lora import (
    ADAPTER_CONFIGS,
    LORA_OPTIONS,
    assert_batch_matches_peft,
    assert_serves_adapters,
    compute_peft_logprobs,
    generate_with_adapters,
    get_matches_by_variant,
    save_adapters,
)
from tests.support.marks import cpu_only
from tests.support.quantized_checkpoints import Awq, save_quantized
from tests.support.traffic import count_steps, use_fallback_steps

pytestmark = [cpu_only, pytest.mark.slow]
OPTIONS = LORA_OPTIONS | {"compilation_config": {"cudagraph_capture_sizes": [4]}}


def list_batch(adapters):
    """Return the adapters of a batch that has every target module, and a base request."""
    return [adapters["linear"], None, adapters["embeddings"]]


def count_base_step_calls(llm):
    """Return the number of recorded calls in each full graph of a batch without adapters."""
    graphs = get_worker(llm).model_runner.cudagraph_manager.graphs
    return {key: len(graph.steps) for key, graph in graphs.items() if not key.num_active_loras}


def test_a_batch_without_adapters_runs_the_base_model_after_a_warm_start(model, tmp_path):
    directory = model("qwen2", tie_word_embeddings=True)  # On the Transformers backend.
    adapters = save_adapters(directory, tmp_path)
    with open_engine(directory, compilation_config=OPTIONS["compilation_config"]) as llm:
        expected = get_matches_by_variant(llm)[0], count_base_step_calls(llm)
    for _ in range(2):
        with open_engine(directory, **OPTIONS) as llm:
            assert (get_matches_by_variant(llm)[0], count_base_step_calls(llm)) == expected
            assert_serves_adapters(llm, adapters)
            report = get_report(llm)
    assert (report["traces"], report["compiles"], report["cache"]["misses"]) == (0, 0, [])


def test_a_draft_model_keeps_the_greedy_tokens(tmp_path):
    directory, settings = save_speculative_models(tmp_path, "draft_model")
    batch = list_batch(save_adapters(directory, tmp_path))
    with open_engine(directory, speculative_config=settings, **LORA_OPTIONS, max_num_seqs=4) as llm:
        assert assert_batch_matches_peft(llm, batch[:2], [9, 4], 16, logprobs=None) > 0
        assert_batch_matches_peft(llm, batch, [9, 4, 30], 8, logprobs=-1, seed=1)
        assert get_report(llm)["built_after_ready"] == {}


def test_a_grammar_takes_full_steps(model, tmp_path):
    constraints.save_byte_tokenizer(directory := model("qwen3", num_hidden_layers=2, seed=23))
    batch, prompts = list_batch(save_adapters(directory, tmp_path)), create_prompts(3, 5, 2)
    with open_engine(directory, skip_tokenizer_init=False, **OPTIONS) as llm:

        def generate_outputs():
            grammar = StructuredOutputsParams(regex="[a-e]{99}")
            options = {"structured_outputs": grammar, "logprobs": 1}
            return generate_with_adapters(llm, prompts, batch, 8, **options)

        with count_steps(llm) as counts:
            outputs = generate_outputs()
        with use_fallback_steps(llm):
            expected = generate_outputs()
        tokenizer = llm.get_tokenizer()
    assert counts["whole"] > 0
    for adapter, output, other in zip(batch, outputs, expected, strict=True):
        tokens = list(output.outputs[0].token_ids)
        assert tokens == list(other.outputs[0].token_ids)
        assert set(tokenizer.decode(tokens)) <= set("abcde")
        # The mask shifts all allowed logprobs of a step equally, so PEFT decides among them.
        logprobs = compute_peft_logprobs(directory, adapter, output.prompt_token_ids + tokens[:-1])
        for step, token in zip(logprobs[-8:], tokens, strict=True):
            assert step[token] > step[tokens].max() - 5e-3


def test_quantized_base_weights(model, tmp_path):
    quantized, dequantized = save_quantized(model("qwen3"), tmp_path, Awq(32))
    batch = list_batch(save_adapters(dequantized, tmp_path))
    with open_engine(quantized, dtype="float16", **OPTIONS) as llm:
        options = {"tolerance": 0.06, "reference": dequantized}
        assert assert_batch_matches_peft(llm, batch, [40, 3, 2], **options) == 3


def test_the_attention_of_an_moe_model(model, tmp_path):
    directory, targets = model("qwen3_moe", **SHAPES["qwen3_moe"]), ["q_proj", "o_proj"]
    configs = {"attention": ADAPTER_CONFIGS["linear"] | {"target_modules": targets}}
    batch = [*save_adapters(directory, tmp_path, configs).values(), None]
    with open_engine(directory, lora_target_modules=["qkv_proj", "o_proj"], **OPTIONS) as llm:
        assert assert_batch_matches_peft(llm, batch, [40, 3]) == 3


def test_an_engine_without_compilation(model, tmp_path):
    batch = list_batch(save_adapters(model("qwen3"), tmp_path))
    with open_engine(model("qwen3"), enforce_eager=True, **LORA_OPTIONS) as llm:
        assert_batch_matches_peft(llm, batch, [40, 3, 2])
        assert_batch_matches_peft(llm, [None], [5])
