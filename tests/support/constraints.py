"""Requests with a grammar, bad words or a thinking budget, and checks of them for any device."""

import itertools
import json
import random
import re
import string
from unittest.mock import patch

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm.config import ReasoningConfig
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from tests.support.engines import GREEDY, get_scheduler
from tests.support.models import VOCAB_SIZE
from tests.support.traffic import count_steps, drain_engine, use_fallback_steps
from vllm_plugin.steps.fallback import FallbackReason

BACKENDS = "xgrammar", "guidance", "outlines"
_SPECIAL_TOKENS = ["<s>", "</s>", "<think>", "</think>"]
_SINGLE_TOKENS = _SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
EOS, THINK_START, THINK_END, X, Y, EXCLAMATION_MARK = map(
    _SINGLE_TOKENS.index, ["</s>", "<think>", "</think>", "X", "Y", "!"]
)
# A thinking budget forces two tokens, of which the parser's marker is the second.
REASONING_OPTIONS = {
    "skip_tokenizer_init": False,
    "reasoning_parser": "deepseek_r1",
    "reasoning_config": ReasoningConfig(reasoning_end_str="!</think>"),
}
PATTERN = r"[a-e]{2}[0-9]"
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["cab", "bed"]}, "ok": {"type": "boolean"}},
    "required": ["kind", "ok"],
    "additionalProperties": False,
}
FILTERS = {"temperature": 1.3, "top_k": 30, "top_p": 0.9, "min_p": 0.02}


def save_byte_tokenizer(directory, vocab_size=VOCAB_SIZE):
    """Save a byte-level tokenizer with reasoning markers, which every grammar backend accepts."""
    pairs = itertools.product(string.ascii_lowercase, repeat=2)
    merges = list(itertools.islice(pairs, vocab_size - len(_SINGLE_TOKENS)))
    vocabulary = dict(zip([*_SINGLE_TOKENS, *map("".join, merges)], itertools.count()))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(_SPECIAL_TOKENS[2:])
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    fast.save_pretrained(directory)


def create_request(rng, is_thinking=False, **options):
    """Return a random prompt and `options` with a seed.

    Args:
        is_thinking: Whether the prompt ends inside its reasoning, where no grammar applies.
        options: Those of `SamplingParams`, except that `grammar` has the arguments of its
            `structured_outputs`, and `adapter` is a `LoRARequest`.
    """
    prompt = rng.choices(range(len(_SPECIAL_TOKENS), VOCAB_SIZE), k=rng.randint(1, 12))
    prompt.append(THINK_START if is_thinking else THINK_END)
    return prompt, {"seed": rng.randrange(2**40)} | options


def draw_request(rng, required=()):
    """Return a request with random constraints and parameters, and the `required` ones."""
    options = dict(rng.choice([GREEDY, {}, FILTERS]))
    candidates = [
        (0.5, {"grammar": rng.choice([{"regex": PATTERN}, {"json": SCHEMA}])}),
        (0.3, {"bad_words": ["XX", "Y"], "logit_bias": {X: 9, Y: 9}}),
        (0.3, {"thinking_token_budget": rng.randint(0, 4)}),
        (0.4, {"logprobs": rng.choice([0, 3, 20])}),
        (0.2, {"repetition_penalty": 1.3, "frequency_penalty": 0.5}),
        (0.2, {"min_tokens": 9}),
        (0.3, {"max_tokens": rng.randint(9, 12)}),
    ]
    for probability, candidate in candidates:
        if rng.random() < probability or not candidate.keys().isdisjoint(required):
            options |= candidate
    return create_request(rng, "thinking_token_budget" in options, **options)


def generate_constrained(llm, requests, new_tokens):
    """Return the completion of each of `create_request`'s results, from an in-process engine."""
    prompts, parameters, adapters = [], [], []
    for prompt, options in requests:
        options = {"max_tokens": new_tokens, "ignore_eos": "grammar" not in options} | options
        if grammar := options.pop("grammar", None):
            options["structured_outputs"] = StructuredOutputsParams(**grammar)
        prompts.append({"prompt_token_ids": prompt})
        adapters.append(options.pop("adapter", None))
        parameters.append(SamplingParams(**options))
    drain_engine(llm)
    llm.reset_prefix_cache()
    # Otherwise the batches would depend on how long a grammar takes to compile.
    manager = get_scheduler(llm).structured_output_manager
    with patch.object(manager, "_use_async_grammar_compilation", False):
        outputs = llm.generate(prompts, parameters, lora_request=adapters, use_tqdm=False)
    drain_engine(llm)
    return [output.outputs[0] for output in outputs]


def assert_completions_match(actual, expected, tolerance=1e-3):
    """Assert equal tokens and finish reasons, and logprobs within `tolerance`."""
    for completion, reference in zip(actual, expected, strict=True):
        assert list(completion.token_ids) == list(reference.token_ids)
        assert completion.finish_reason == reference.finish_reason != "error"
        positions = zip(completion.logprobs or (), reference.logprobs or (), strict=True)
        for entries, reference_entries in positions:
            assert next(iter(entries)) == next(iter(reference_entries))
            pairs = zip(*map(_list_logprobs, (entries, reference_entries)), strict=True)
            assert all(a == b or abs(a - b) <= tolerance for a, b in pairs)


def _list_logprobs(entries):
    """Return the values in order, because tokens with equal values may be listed in any order."""
    return sorted(entry.logprob for entry in entries.values())


def compare_with_fallback_steps(llm, requests, new_tokens, tolerance=1e-3):
    """Return the completions, after asserting that they took full steps and equal the fallback."""
    with count_steps(llm) as counts:
        actual = generate_constrained(llm, requests, new_tokens)
    assert counts.keys() == {FallbackReason.PREFILL, "whole"}
    with use_fallback_steps(llm):
        expected = generate_constrained(llm, requests, new_tokens)
    assert_completions_match(actual, expected, tolerance)
    return actual


def check_grammars(llm, backend="xgrammar", tolerance=1e-3, has_schema=True):
    """Check a batch of constrained and unconstrained requests, greedy and seeded."""
    rng, regex = random.Random(backend), {"regex": PATTERN}
    requests = [
        create_request(rng, max_tokens=4, logprobs=2),
        create_request(rng, grammar=regex, logprobs=3, **FILTERS),
        create_request(rng, grammar={"json": SCHEMA} if has_schema else regex, **GREEDY),
    ]
    config = llm.llm_engine.vllm_config.structured_outputs_config
    with patch.object(config, "backend", backend):
        _, matching, last = compare_with_fallback_steps(llm, requests, 60, tolerance)
    assert backend in get_scheduler(llm).structured_output_manager.backends
    assert re.fullmatch(PATTERN, matching.text) and matching.token_ids[-1] == EOS
    if not has_schema:
        assert re.fullmatch(PATTERN, last.text)
    elif last.finish_reason == "stop":  # The schema allows any amount of whitespace.
        assert json.loads(last.text).keys() == SCHEMA["properties"].keys()
    else:
        assert last.text.lstrip().startswith("{")


def check_bad_words(llm, tolerance=1e-3):
    """Check that bad words of one and two tokens are banned only in their own request."""
    rng, bias = random.Random(0), GREEDY | {"logit_bias": {X: 60, Y: 90}}
    requests = [
        create_request(rng, bad_words=["XX", "Y"], logprobs=2, **bias),
        create_request(rng, **bias),
        create_request(rng, bad_words=["Y"], presence_penalty=1, **FILTERS),
    ]
    banned, allowed, _ = compare_with_fallback_steps(llm, requests, 4, tolerance)
    assert [token == X for token in banned.token_ids] == [True, False] * 2
    assert Y not in banned.token_ids and list(allowed.token_ids) == [Y] * 4


def check_thinking_budgets(llm, tolerance=1e-3):
    """Check that a budget ends the reasoning, and that a grammar applies from there."""
    rng, thinking = random.Random(0), {"is_thinking": True, "logit_bias": {THINK_END: -100}}
    grammar = {"regex": "[0-9]"}
    requests = [
        create_request(rng, thinking_token_budget=2, logprobs=1, **thinking),
        create_request(rng, thinking_token_budget=1, grammar=grammar, **FILTERS, **thinking),
        create_request(rng, **GREEDY, **thinking),
    ]
    limited, constrained, unlimited = compare_with_fallback_steps(llm, requests, 4, tolerance)
    assert list(limited.token_ids[2:4]) == [EXCLAMATION_MARK, THINK_END]
    assert re.search(r"!</think>[0-9]$", constrained.text)
    assert constrained.token_ids.index(THINK_END) == 2 and THINK_END not in unlimited.token_ids
