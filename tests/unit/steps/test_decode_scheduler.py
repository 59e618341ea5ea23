"""The fast path gives the batches, outputs, statistics and blocks of vLLM's own scheduler."""

import random
import zlib
from collections import Counter, defaultdict, deque
from dataclasses import asdict
from unittest.mock import patch

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import RepetitionDetectionParams, StructuredOutputsParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from tests.support.traffic import BLOCK_SIZE, MAX_MODEL_LEN, save_tokenizer
from vllm_plugin.steps.decode_scheduler import DecodeScheduler
from vllm_plugin.steps.logprobs import merge_logprobs
from vllm_plugin.steps.multi_step import get_num_steps, split_steps

COUNTERS = (
    "num_computed_tokens",
    "num_in_flight_tokens",
    "num_output_placeholders",
    "num_output_placeholder_steps",
    "num_stale_output_tokens",
)


def create_scheduler(scheduler_class, config, num_blocks, window=None):
    """Return a scheduler for a full-attention layer, and one with `window` if that is given."""
    config.cache_config.num_gpu_blocks = num_blocks
    spec = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=8, dtype=torch.half)
    policy = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    groups = [KVCacheGroup({"layer": spec}, policy, BLOCK_SIZE)]
    if window:
        policy = ManagerConfig(SlidingWindowManager, SlidingWindowManager.Params(window))
        groups.append(KVCacheGroup({"window_layer": spec}, policy, BLOCK_SIZE))
    cache = KVCacheConfig(num_blocks, [], groups)
    manager = StructuredOutputManager(config)
    manager._use_async_grammar_compilation = False
    options = {"include_finished_set": True, "collect_stats": True}
    return scheduler_class(config, cache, manager, BLOCK_SIZE, **options)


def create_grammar():
    """Return the parameters of a grammar that rejects the token 13, which the worker may sample."""
    grammar = StructuredOutputsParams(regex="(<([0-9]|1[0-24-9]|[2-4][0-9])>)*")
    grammar._backend = "xgrammar"
    return grammar


def create_request(rng, request_id, has_grammars=False):
    """Return a random request. Tokens are below 50, and greedy outputs repeat between requests."""
    prompt = [7] * rng.choice([1, 14, 15, 16, 17, 40]) + [rng.randrange(3)] * rng.choice([0, 1, 30])
    params = SamplingParams(
        max_tokens=rng.choice([1, 2, 3, 20, 50, MAX_MODEL_LEN]),
        stop_token_ids=rng.choice([[], [], [5], [6, 8]]),
        logprobs=rng.choice([None, None, 1]),
        repetition_detection=RepetitionDetectionParams(1, 1, 2) if rng.random() < 0.05 else None,
        structured_outputs=create_grammar() if has_grammars and rng.random() < 0.5 else None,
    )
    return Request(
        request_id,
        prompt,
        params,
        None,
        client_index=int(rng.random() < 0.2),
        trace_headers={"traceparent": request_id} if rng.random() < 0.1 else None,
        arrival_time=float(request_id),
        priority=rng.randrange(3),
        block_hasher=get_request_block_hasher(BLOCK_SIZE, sha256),
    )


def sample_tokens(scheduled, requests):
    """Return a worker's output for `scheduled`. `requests` holds the worker's tokens by request."""
    cached = scheduled.scheduled_cached_reqs
    num_computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    for new in scheduled.scheduled_new_reqs:
        requests[new.req_id] = list(new.prefill_token_ids)
        num_computed[new.req_id] = new.num_computed_tokens
    # As in vLLM's worker, decodes come first.
    request_ids = sorted(scheduled.num_scheduled_tokens, key=scheduled.num_scheduled_tokens.get)
    output = ModelRunnerOutput(request_ids, sampled_token_ids=[])
    for key in request_ids:
        is_complete = num_computed[key] + scheduled.num_scheduled_tokens[key] == len(requests[key])
        output.sampled_token_ids.append([zlib.crc32(bytes(requests[key])) % 50] * is_complete)
        requests[key] += output.sampled_token_ids[-1]
    rows = np.array([[int(key), len(requests[key])] for key in request_ids]).reshape(-1, 2)
    output.logprobs = LogprobsLists(rows, -rows, rows[:, 0])
    return output


def describe_results(results):
    """Return the engine's outputs without timestamps, in no order and whatever client has stats."""
    outputs, finished, stats = {}, {}, []
    for client_index, result in results.items():
        finished |= dict.fromkeys(result.finished_requests or (), client_index)
        stats += [result.scheduler_stats] * (result.scheduler_stats is not None)
        for index, output in enumerate(result.outputs):
            output.events = [event.type for event in output.events or ()]
            packed = result.packed_logprobs
            logprobs = packed.slice_request(index).logprobs.tolist() if packed else []
            outputs[output.request_id] = client_index, output, logprobs
    return outputs, finished, stats


def describe_state(scheduler):
    """Return the queues, the tokens and hashes of each request, and the state of each block."""
    pool = scheduler.kv_cache_manager.block_pool
    return (
        [[each.request_id for each in queue] for queue in (scheduler.running, scheduler.waiting)],
        [
            (
                each.status,
                list(each.all_token_ids),
                list(each.output_token_ids),
                each.block_hashes[:],
            )
            for each in scheduler.requests.values()
        ],
        [(block.ref_cnt, block.block_hash) for block in pool.blocks],
        [block.block_id for block in pool.free_block_queue.get_all_free_blocks()],
    )


def run_traffic(scheduler, seed, depth, counts):
    """Yield all that is visible of `scheduler` under random traffic, with `depth` in flight."""
    rng, in_flight, worker_requests = random.Random(seed), deque(), {}
    has_tokenizer = not scheduler.vllm_config.model_config.skip_tokenizer_init
    for step in range(400):
        for index in range(rng.choices([0, 1, 4], [0.88, 0.1, 0.02])[0]):
            request = create_request(rng, str(10 * step + index), has_tokenizer)
            scheduler.structured_output_manager.grammar_init(request)
            scheduler.add_request(request)
        action = rng.random()
        if action < 0.02 and scheduler.requests:
            request_id = rng.choice(list(scheduler.requests))
            scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)
        elif action < 0.025:
            scheduler.reset_prefix_cache(reset_running_requests=True)
        elif action < 0.035:
            scheduler.set_pause_state(rng.choice([PauseState.PAUSED_NEW, PauseState.PAUSED_ALL]))
        elif action < 0.3 and scheduler.pause_state is not PauseState.UNPAUSED:
            scheduler.set_pause_state(PauseState.UNPAUSED)
        elif action > 0.98:
            if isinstance(scheduler, DecodeScheduler):
                scheduler.decodes.remove_all_requests()
            yield [[getattr(each, name) for name in COUNTERS] for each in scheduler.running]
        scheduled = scheduler.schedule(throttle_prefills=rng.random() < 0.03)
        in_flight.append((scheduled, sample_tokens(scheduled, worker_requests)))
        new_ids = [(new.req_id, new.block_ids) for new in scheduled.scheduled_new_reqs]
        fields = {name: getattr(scheduled, name) for name in scheduled.__dataclass_fields__}
        yield fields | {"scheduled_new_reqs": new_ids}, list(scheduled.num_scheduled_tokens)
        yield asdict(scheduled.scheduled_cached_reqs), describe_state(scheduler)
        if isinstance(scheduler, DecodeScheduler):
            counts["fast"] += len(scheduler.decodes.members)
            counts["grammars"] += len(scheduler.decodes.members_with_grammar)
            counts["all"] += len(scheduled.num_scheduled_tokens)
            counts["preempted"] += len(scheduled.preempted_req_ids)
        while len(in_flight) >= (depth if rng.random() < 0.95 else 1):
            yield describe_results(scheduler.update_from_output(*in_flight.popleft()))
            yield describe_state(scheduler)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scheduling_policy": "priority"},
        {"enable_prefix_caching": False, "long_prefill_token_threshold": 20},
        {"skip_tokenizer_init": False},
    ],
    ids=["FCFS", "priority", "no prefix cache, chunk limit", "grammars"],
)
@pytest.mark.parametrize("seeds", [range(9), pytest.param(range(9, 60), marks=pytest.mark.slow)])
def test_the_fast_path_matches_vllm_after_every_call(configure, model, options, seeds):
    save_tokenizer(model("qwen3"))
    limits = {"max_model_len": MAX_MODEL_LEN, "max_num_seqs": 6, "max_num_batched_tokens": 48}
    config, counts = configure(block_size=BLOCK_SIZE, **limits, **options), Counter()
    init_none_hash(sha256)
    for seed in seeds:
        num_blocks, depth = (9, 14, 60)[seed % 3], 1 + seed // 3 % 3
        actual, expected = (
            run_traffic(create_scheduler(each, config, num_blocks), seed, depth, counts)
            for each in (DecodeScheduler, AsyncScheduler)
        )
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert pair[0] == pair[1], f"{seed=} {index=}"
    assert counts["fast"] > counts["all"] / 5
    assert counts["preempted"] > len(seeds)
    assert bool(counts["grammars"]) == ("skip_tokenizer_init" in options)


def test_no_request_joins_the_fast_path_for_a_step_that_vllm_schedules(configure):
    limits = {"max_model_len": MAX_MODEL_LEN, "max_num_seqs": 2, "scheduling_policy": "priority"}
    scheduler = create_scheduler(DecodeScheduler, configure(block_size=BLOCK_SIZE, **limits), 60)
    for request_id in "012":
        scheduler.add_request(Request(request_id, [7], SamplingParams(max_tokens=20), None))
    worker_requests, decodes = {}, scheduler.decodes
    with patch.object(decodes, "add_request", wraps=decodes.add_request) as add_request:
        for step in range(6):
            if step == 4:
                assert not add_request.called
                scheduler.finish_requests("2", RequestStatus.FINISHED_ABORTED)
            scheduled = scheduler.schedule()
            scheduler.update_from_output(scheduled, sample_tokens(scheduled, worker_requests))
    assert list(decodes.members) == ["0", "1"]


class CyclingStepScheduler(DecodeScheduler):
    """Requests 1 to 19 steps for each batch in turn, whatever the timings."""

    def _choose_num_steps(self):
        decodes = self.decodes
        num_remaining = decodes.get_first_end_step() - decodes.num_steps
        num_steps = min(1 + decodes.num_batches % 19, num_remaining)
        return num_steps if self._has_free_blocks(num_steps) else 1


class CheckingWorker:
    """Writes a checksum of its prefix to each token's KV slot, and checks every slot it reads."""

    def __init__(self, window):
        self.windows = [MAX_MODEL_LEN, window] if window else [MAX_MODEL_LEN]
        self.tokens, self.tables, self.slots = {}, {}, {}

    def run_batch(self, scheduled):
        """Return the output of all steps of `scheduled`."""
        steps = split_steps(scheduled) if get_num_steps(scheduled) > 1 else [scheduled]
        first, *others = outputs = list(map(self._run_step, steps))
        for other in others:
            for row, token_ids in enumerate(other.sampled_token_ids):
                first.sampled_token_ids[row] += token_ids
        if others:
            first.logprobs = merge_logprobs(outputs)
        return first

    def _run_step(self, scheduled):
        cached = scheduled.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for key, block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, group_ids in zip(self.tables[key], block_ids or (), strict=False):
                table += group_ids
        for new in scheduled.scheduled_new_reqs:
            self.tables[new.req_id] = list(map(list, new.block_ids))
            starts[new.req_id] = new.num_computed_tokens
        output, reads = sample_tokens(scheduled, self.tokens), []
        for key, num_tokens in scheduled.num_scheduled_tokens.items():
            start, tokens = starts[key], bytes(self.tokens[key])
            for table, window in zip(self.tables[key], self.windows, strict=True):
                for position in range(max(start + 1 - window, 0), start + num_tokens):
                    slot = table[position // BLOCK_SIZE], position % BLOCK_SIZE
                    reads.append((slot, zlib.crc32(tokens[: position + 1])))
                    if position >= start:
                        self.slots[slot] = reads[-1][1]
        assert all(self.slots[slot] == checksum for slot, checksum in reads)
        return output


def run_to_completion(scheduler, seed, depth, window, counts):
    """Return the tokens, logprobs and finish reasons of the requests that were not aborted."""
    rng, worker, in_flight = random.Random(seed), CheckingWorker(window), deque()
    requests = deque(create_request(rng, str(index)) for index in range(40))
    rows, finished = defaultdict(list), {}
    while requests or scheduler.has_requests() or in_flight:
        if requests and rng.random() < 0.15:
            scheduler.add_request(requests.popleft())
        if (action := rng.random()) < 0.01 and scheduler.requests:
            request_id = rng.choice(list(scheduler.requests))
            scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)
        elif action < 0.015:
            scheduler.reset_prefix_cache(reset_running_requests=True)
        if scheduler.has_requests():
            scheduled = scheduler.schedule()
            counts["multi-step"] += get_num_steps(scheduled) > 1
            in_flight.append((scheduled, worker.run_batch(scheduled)))
        if len(in_flight) >= (depth if scheduler.has_requests() else 1):
            outputs, _, _ = describe_results(scheduler.update_from_output(*in_flight.popleft()))
            for key, (_, output, logprobs) in outputs.items():
                rows[key, "tokens"] += output.new_token_ids
                rows[key, "logprobs"] += logprobs
                if output.finished:
                    reasons = output.finish_reason, output.stop_reason
                    finished[key] = rows[key, "tokens"], rows[key, "logprobs"], reasons
    assert not any(block.ref_cnt for block in scheduler.kv_cache_manager.block_pool.blocks[1:])
    return finished


@pytest.mark.parametrize("window", [None, 20], ids=["full attention", "with a sliding window"])
@pytest.mark.parametrize("seeds", [range(9), pytest.param(range(9, 90), marks=pytest.mark.slow)])
def test_multi_step_batches_read_valid_blocks_and_finish_like_vllm(configure, window, seeds):
    limits = {"max_model_len": MAX_MODEL_LEN, "max_num_seqs": 6, "max_num_batched_tokens": 48}
    config, counts = configure(block_size=BLOCK_SIZE, **limits), Counter()
    init_none_hash(sha256)
    for seed in seeds:
        num_blocks, depth = (14, 20, 60)[seed % 3], 1 + seed // 3 % 3
        schedulers = (
            create_scheduler(each, config, num_blocks, window)
            for each in (CyclingStepScheduler, AsyncScheduler)
        )
        actual, expected = (
            run_to_completion(each, seed, depth, window, counts) for each in schedulers
        )
        request_ids = actual.keys() & expected.keys()
        assert len(request_ids) > 20
        for request_id in request_ids:
            assert actual[request_id] == expected[request_id], f"{seed=} {request_id=}"
    assert counts["multi-step"] > 10 * len(seeds)
