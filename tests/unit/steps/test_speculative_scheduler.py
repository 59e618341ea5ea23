"""Batches of several speculative steps keep the tokens, statistics and blocks of single steps."""

import random
import zlib
from collections import Counter, defaultdict, deque
from unittest.mock import patch

import pytest
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from tests.support.traffic import BLOCK_SIZE, MAX_MODEL_LEN
from tests.unit.steps.test_decode_scheduler import create_scheduler
from vllm_plugin.devices import support
from vllm_plugin.steps import multi_step
from vllm_plugin.steps.speculative_scheduler import SpeculativeScheduler

NUM_DRAFTS = 3


def get_next_token(token_ids):
    """Return the token that the simulated model samples after `token_ids`."""
    return zlib.crc32(bytes(token_ids)) % 50


class SimulatedWorker:
    """Keeps the exact token counts, as the device does, and checks each KV slot that it reads."""

    def __init__(self, num_lookahead_tokens):
        self.num_lookahead_tokens = num_lookahead_tokens
        self.tokens, self.num_computed, self.tables, self.slots = {}, {}, {}, {}

    def run_batch(self, scheduled):
        """Return the output of all steps of `scheduled`."""
        is_uniform = multi_step.has_uniform_steps(scheduled, NUM_DRAFTS)
        if not is_uniform or scheduled.scheduled_new_reqs:
            assert multi_step.get_num_steps(scheduled) == 1
            return self._run_step(scheduled)
        outputs = list(map(self._run_step, multi_step.split_steps(scheduled)))
        merged = multi_step.merge_outputs(outputs, logprobs=None)
        fields = {name: getattr(merged, name) for name in ("sampled_token_ids", "token_counts")}
        return multi_step.MultiStepOutput(merged.req_ids, **fields)

    def _run_step(self, scheduled):
        cached = scheduled.scheduled_cached_reqs
        for key, block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            self.tables[key] += block_ids[0] if block_ids else []
        for new in scheduled.scheduled_new_reqs:
            self.tokens[new.req_id] = list(new.prefill_token_ids)
            self.tables[new.req_id] = list(new.block_ids[0])
            self.num_computed[new.req_id] = new.num_computed_tokens
        drafts, counts = scheduled.scheduled_spec_decode_tokens, scheduled.num_scheduled_tokens
        rows = [self._run_request(key, counts[key], len(drafts.get(key, ()))) for key in counts]
        return ModelRunnerOutput(list(counts), sampled_token_ids=rows)

    def _run_request(self, key, num_tokens, num_drafts):
        tokens, start, table = self.tokens[key], self.num_computed[key], self.tables[key]
        assert start + num_tokens < MAX_MODEL_LEN
        end = min(start + num_tokens + self.num_lookahead_tokens, MAX_MODEL_LEN)
        slots = [(table[index // BLOCK_SIZE], index % BLOCK_SIZE) for index in range(end)]
        assert all(self.slots[slots[index]] == tokens[: index + 1] for index in range(start))
        num_accepted = min(get_next_token(tokens[::-1]) % (NUM_DRAFTS + 2), num_drafts)
        num_known, self.num_computed[key] = len(tokens), start + num_tokens - num_drafts
        if self.num_computed[key] == num_known:
            for _ in range(1 + num_accepted):
                tokens.append(get_next_token(tokens))
            self.num_computed[key] += num_accepted
        for index in range(start, end):
            is_valid = index < self.num_computed[key]
            self.slots[slots[index]] = tokens[: index + 1] if is_valid else None
        return tokens[num_known:]


def create_request(rng, request_id):
    """Return a random request, whose prompt may share a prefix with others' prompts and outputs."""
    prompt = [7] * rng.choice([2, 15, 16, 17])
    for _ in range(rng.choice([0, 0, 20])):
        prompt.append(get_next_token(prompt))
    params = SamplingParams(
        max_tokens=rng.choice([1, 2, 20, 50, MAX_MODEL_LEN]),
        stop_token_ids=rng.choice([[], [], [5], [6, 8]]),
    )
    hasher = get_request_block_hasher(BLOCK_SIZE, sha256)
    return Request(request_id, prompt, params, None, block_hasher=hasher)


def serve_traffic(scheduler, seed, has_arrivals):
    """Return the tokens of each request that was not aborted, and counts of events and drafts."""
    rng, in_flight = random.Random(seed), deque()
    worker, pool = SimulatedWorker(scheduler.num_lookahead_tokens), scheduler.kv_cache_manager
    num_free_blocks = pool.block_pool.get_num_free_blocks()
    waiting = [create_request(rng, str(index)) for index in range(10 if has_arrivals else 3)]
    tokens, counts = defaultdict(list), Counter()
    while waiting or in_flight or scheduler.has_requests():
        while waiting and (not has_arrivals or rng.random() < 0.08):
            scheduler.add_request(waiting.pop())
        if has_arrivals and "0" in scheduler.requests and rng.random() < 0.1:
            scheduler.finish_requests("0", RequestStatus.FINISHED_ABORTED)
        if scheduler.has_requests():
            scheduled = scheduler.schedule()
            in_flight.append((scheduled, worker.run_batch(scheduled)))
            counts["multi-step batches"] += multi_step.get_num_steps(scheduled) > 1
            counts["preemptions"] += len(scheduled.preempted_req_ids)
        if len(in_flight) > scheduler.has_requests():
            for result in scheduler.update_from_output(*in_flight.popleft()).values():
                for output in result.outputs:
                    tokens[output.request_id] += output.new_token_ids
                if stats := result.scheduler_stats and result.scheduler_stats.spec_decoding_stats:
                    counts.update(drafts=stats.num_drafts, verified=stats.num_verified_tokens)
                    counts.update(dict(enumerate(stats.num_accepted_tokens_per_pos)))
    assert pool.block_pool.get_num_free_blocks() == num_free_blocks
    tokens.pop("0", None)
    return tokens, counts


@pytest.fixture(params=["ngram", "draft_model"])
def config(request, configure, model, monkeypatch):
    """The config of a method without lookahead tokens, and of one with them."""
    monkeypatch.setattr(support, "check_config_support", lambda *_: None)
    speculation = {"method": request.param, "num_speculative_tokens": NUM_DRAFTS}
    if request.param == "draft_model":
        speculation["model"] = str(model("qwen3"))
    limits = {"max_model_len": MAX_MODEL_LEN, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    init_none_hash(sha256)
    return configure(block_size=BLOCK_SIZE, speculative_config=speculation, **limits)


def serve_both_ways(config, seed, num_blocks, has_arrivals):
    """Return the results of `serve_traffic` with the plugin's scheduler and with vLLM's."""
    rng = random.Random(seed)
    with patch("vllm_plugin.steps.scheduler.choose_num_steps", lambda **_: rng.randint(1, 16)):
        return [
            serve_traffic(create_scheduler(each, config, num_blocks), seed, has_arrivals)
            for each in (SpeculativeScheduler, AsyncScheduler)
        ]


def test_a_fixed_batch_has_the_tokens_and_drafts_of_single_steps(config):
    assert config.scheduler_config.get_scheduler_cls() is SpeculativeScheduler
    num_multi_step_batches = 0
    for seed in range(60):
        (tokens, counts), expected = serve_both_ways(config, seed, 60, has_arrivals=False)
        num_multi_step_batches += counts.pop("multi-step batches")
        assert (tokens, counts) == expected, seed
    assert num_multi_step_batches > 30


def test_arrivals_aborts_and_preemptions_keep_every_token_and_kv_slot(config):
    totals = Counter()
    for seed in range(40):
        num_blocks = (8, 11, 60)[seed % 3]
        (tokens, counts), (expected, _) = serve_both_ways(config, seed, num_blocks, True)
        assert tokens == expected, seed
        totals += counts
    assert totals["multi-step batches"] > 40 and totals["preemptions"] > 10
