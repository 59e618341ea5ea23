"""Seeded random request traffic, and an engine's outputs for it."""

import random
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from tests.support.engines import get_report, get_scheduler
from tests.support.models import VOCAB_SIZE
from vllm_plugin.steps.logprobs import MAX_LOGPROBS

MAX_MODEL_LEN = 96
BLOCK_SIZE = 16
# Engine options that cause padded batches and preemptions.
SMALL_CACHE_OPTIONS = {
    "skip_tokenizer_init": False,
    "max_model_len": MAX_MODEL_LEN,
    "block_size": BLOCK_SIZE,
    "max_num_seqs": 10,
    "max_num_batched_tokens": 48,
    "num_gpu_blocks_override": 13,
}
CAPTURE_SIZES = {
    "decode_cudagraph_capture_request_sizes": [1, 3, 8],
    "prefill_cudagraph_capture_token_sizes": [8, 32],
}


def save_tokenizer(directory):
    """Save a tokenizer that decodes token ID n as "<n>"."""
    tokenizer = Tokenizer(models.WordLevel({f"<{n}>": n for n in range(VOCAB_SIZE)}, "<0>"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<1>").save_pretrained(directory)


@dataclass
class Arrival:
    """One request.

    Attributes:
        time: When it arrives, in tokens returned so far, because batches differ in step count.
        options: The arguments of `SamplingParams`.
        abort_after_tokens: The client aborts once it has this many tokens.
        resets_cache: Whether to reset the prefix cache first, as a weight update does. That
            preempts every request and drops its tokens in flight.
    """

    time: int
    prompt: list[int]
    options: dict
    abort_after_tokens: int | None
    resets_cache: bool = False


def _draw_sampling_options(rng):
    """Return random arguments for `SamplingParams`."""
    token_ids = range(2, VOCAB_SIZE)
    candidates = {
        "temperature": (0.6, rng.choice([0, 0, 0.5, 1.3])),
        "top_k": (0.25, rng.randint(1, 40)),
        "top_p": (0.25, rng.uniform(0.3, 1)),
        "min_p": (0.15, rng.uniform(0, 0.3)),
        "repetition_penalty": (0.15, 1.4),
        "frequency_penalty": (0.1, 0.8),
        "logit_bias": (0.1, {rng.choice(token_ids): 3.0}),
        "allowed_token_ids": (0.05, rng.sample(token_ids, 200)),
        "stop_token_ids": (0.4, rng.sample(token_ids, 12)),
        "stop": (0.1, [f"{n}> <" for n in rng.sample(range(10, 100), 4)]),
        "ignore_eos": (0.3, True),
        "logprobs": (0.2, rng.choice([0, 1, 5, MAX_LOGPROBS, MAX_LOGPROBS + 1])),
        "bad_words": (0.03, ["<7>"]),
    }
    options = {
        name: value
        for name, (probability, value) in candidates.items()
        if rng.random() < probability
    }
    options["max_tokens"] = rng.choice(
        [1, 2, BLOCK_SIZE, rng.randint(3, 60), MAX_MODEL_LEN, MAX_MODEL_LEN]
    )
    if rng.random() < 0.2:
        options["min_tokens"] = rng.randint(1, min(options["max_tokens"], 20))
    if options.get("temperature") != 0 and rng.random() < 0.2:
        options["n"] = rng.randint(2, 3)
    # Without a seed, a request draws a new seed whenever it is preempted.
    return options | {"seed": rng.randrange(2**40)}


def generate_traffic(seed):
    """Return a random list of `Arrival`s, in order of time."""
    rng, arrivals, time = random.Random(seed), [], 0
    shared_prefix = [rng.randrange(2, VOCAB_SIZE) for _ in range(2 * BLOCK_SIZE)]
    # Every fourth seed starts with a burst of requests that exceeds the KV cache.
    for _ in range(6 * (seed % 4 == 0)):
        options = {"seed": rng.randrange(2**40), "max_tokens": 50, "ignore_eos": True}
        arrivals.append(Arrival(0, rng.choices(shared_prefix, k=rng.randint(1, 9)), options, None))
    for _ in range(rng.randint(1, 10)):
        time += rng.choice([0, 0, 0, 5, 60])
        length = rng.choice(
            [1, BLOCK_SIZE - 1, BLOCK_SIZE, BLOCK_SIZE + 1, rng.randint(2, 70), MAX_MODEL_LEN - 2]
        )
        prompt = shared_prefix * (rng.random() < 0.4) + rng.choices(range(2, VOCAB_SIZE), k=length)
        options = _draw_sampling_options(rng)
        aborts = "n" not in options and rng.random() < 0.15
        arrivals.append(
            Arrival(time, prompt[:length], options, rng.randint(1, 30) * aborts or None)
        )
    arrivals[-1].resets_cache = seed % 3 == 0
    return arrivals


def summarize_logprobs(entries):
    """Return the sampled token, the entry count and the approximate values of one position."""
    values = sorted(entry.logprob for entry in entries.values())
    return next(iter(entries)), len(entries), ApproximateValues(values)


class ApproximateValues(list):
    """Log-probabilities that compare equal within the rounding of another batch size."""

    def __eq__(self, other):
        return list(self) == pytest.approx(list(other), abs=1e-3)


def collect_outputs(llm, arrivals):
    """Return the tokens, text, logprobs, finish reason and usage of each choice of each request."""
    engine, waiting, num_returned = llm.llm_engine, list(enumerate(arrivals)), 0
    streams = defaultdict(lambda: {"tokens": [], "text": "", "logprobs": []})
    while waiting or engine.has_unfinished_requests():
        while waiting and (
            waiting[0][1].time <= num_returned or not engine.has_unfinished_requests()
        ):
            index, arrival = waiting.pop(0)
            if arrival.resets_cache:
                engine.reset_prefix_cache(reset_running_requests=True)
            params = SamplingParams(**arrival.options, output_kind=RequestOutputKind.DELTA)
            engine.add_request(str(index), {"prompt_token_ids": arrival.prompt}, params)
        for output in engine.step():
            abort_after_tokens = arrivals[int(output.request_id)].abort_after_tokens
            for choice in output.outputs:
                stream = streams[output.request_id, choice.index]
                num_returned += len(choice.token_ids)
                stream["tokens"] += choice.token_ids
                stream["text"] += choice.text
                stream["logprobs"] += map(summarize_logprobs, choice.logprobs or ())
                stream["end"] = choice.finish_reason, choice.stop_reason
                stream["usage"] = len(output.prompt_token_ids), len(stream["tokens"])
                if abort_after_tokens and len(stream["tokens"]) >= abort_after_tokens:
                    engine.abort_request([output.request_id])
                    streams[output.request_id, 0] = {
                        "tokens": stream["tokens"][:abort_after_tokens]
                    }
    drain_engine(llm)
    return dict(streams)


def drain_engine(llm):
    """Wait for the batches that are still in flight for finished requests."""
    client = llm.llm_engine.engine_core
    while client.engine_core.batch_queue or get_scheduler(llm).has_requests():
        client.get_output()


@contextmanager
def use_fallback_steps(llm):
    """Make every rank of the engine take only fallback steps in the block."""

    def enter_context(worker):
        worker.fallback_context = ExitStack()
        worker.fallback_context.enter_context(worker.model_runner.enter_self_check(False, None))

    llm.collective_rpc(enter_context)
    try:
        yield
    finally:
        llm.collective_rpc(lambda worker: worker.fallback_context.close())


@contextmanager
def count_steps(llm):
    """Yield a counter that on exit has the block's steps, by fallback reason or as "whole"."""

    def get_totals():
        steps = get_report(llm)["steps"]
        return Counter(steps["ordinary"], whole=steps["whole"])

    before, counts = get_totals(), Counter()
    yield counts
    drain_engine(llm)
    counts.update(get_totals() - before)
