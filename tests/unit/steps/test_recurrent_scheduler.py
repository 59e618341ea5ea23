"""The scheduler of a hybrid model keeps each state valid, and holds no more blocks than vLLM's."""

import zlib
from collections import Counter

import pytest
import torch
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    MambaSpec,
    ManagerConfig,
)
from vllm.v1.structured_output import StructuredOutputManager

from tests.support.traffic import BLOCK_SIZE, MAX_MODEL_LEN
from tests.unit.steps import test_decode_scheduler as harness
from vllm_plugin.steps.multi_step import get_num_steps
from vllm_plugin.steps.recurrent_scheduler import RecurrentStateScheduler
from vllm_plugin.steps.scheduler import MultiStepScheduler

LIMITS = {"max_model_len": MAX_MODEL_LEN, "max_num_seqs": 6, "max_num_batched_tokens": 48}
CACHING_OPTIONS = {
    "sparse retention": {"prefix_cache_retention_interval": 0},
    "dense retention": {"prefix_cache_retention_interval": None},
    "no prefix cache": {"enable_prefix_caching": False},
}


@pytest.fixture(params=CACHING_OPTIONS)
def config(request, configure):
    """Return a config with each way of caching states."""
    init_none_hash(sha256)
    config = configure(block_size=BLOCK_SIZE, **LIMITS)
    vars(config.cache_config).update(CACHING_OPTIONS[request.param])
    return config


def create_scheduler(scheduler_class, config, num_blocks):
    """Return a scheduler for one full-attention layer and one recurrent layer."""
    cache = config.cache_config
    cache.num_gpu_blocks = num_blocks
    size = cache.mamba_block_size = BLOCK_SIZE if cache.enable_prefix_caching else MAX_MODEL_LEN
    keys = AttentionSpec(block_size=BLOCK_SIZE, num_kv_heads=1, head_size=8, dtype=torch.half)
    state = MambaSpec(block_size=size, shapes=((8,),), dtypes=(torch.half,))
    state_params = MambaManager.Params(enable_prefix_caching=cache.enable_prefix_caching)
    attention_policy = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    groups = [
        KVCacheGroup({"attention": keys}, attention_policy, BLOCK_SIZE),
        KVCacheGroup({"state": state}, ManagerConfig(MambaManager, state_params), size),
    ]
    kv_config = KVCacheConfig(num_blocks, [], groups)
    kv_config.prefix_cache_retention_interval = cache.prefix_cache_retention_interval
    manager = StructuredOutputManager(config)
    return scheduler_class(config, kv_config, manager, size, include_finished_set=True)


class StateCheckingWorker(harness.CheckingWorker):
    """Also keeps a checksum of its prefix as each state, which only a first step may move."""

    def __init__(self, block_size):
        super().__init__(None)
        self.block_size, self.state_tables = block_size, {}

    def run_batch(self, scheduled):
        """Check and advance each request's state, and return the output of all steps."""
        cached, num_steps = scheduled.scheduled_cached_reqs, get_num_steps(scheduled)
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for key, block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            self.state_tables[key] += block_ids[1] if block_ids else []
        for new in scheduled.scheduled_new_reqs:
            self.state_tables[new.req_id] = list(new.block_ids[1])
            new.block_ids, starts[new.req_id] = new.block_ids[:1], new.num_computed_tokens
        output, writes = super().run_batch(scheduled), {}
        for key, num_tokens in scheduled.num_scheduled_tokens.items():
            table, start, tokens = self.state_tables[key], starts[key], bytes(self.tokens[key])
            first_end, end = start + num_tokens // num_steps, start + num_tokens
            if start:
                source = table[(start - 1) // self.block_size]
                assert self.slots[source, 0] == ("state", zlib.crc32(tokens[:start]))
            target = table[(first_end - 1) // self.block_size]
            assert (end - 1) // self.block_size == (first_end - 1) // self.block_size
            writes[target, 0] = "state", zlib.crc32(tokens[:end])
        self.slots |= writes
        return output


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.slow)])
def test_multi_step_batches_read_valid_states_and_finish_like_vllm(config, monkeypatch, seeds):
    choose_num_steps, counts = harness.CyclingStepScheduler._choose_num_steps, Counter()
    monkeypatch.setattr(MultiStepScheduler, "_choose_num_steps", choose_num_steps)
    monkeypatch.setattr(
        harness,
        "CheckingWorker",
        lambda _: StateCheckingWorker(config.cache_config.mamba_block_size),
    )
    for seed in seeds:
        num_blocks, depth = (14, 24, 80)[seed % 3], 1 + (seed + seed // 3) % 3
        actual, expected = (
            harness.run_to_completion(
                create_scheduler(each, config, num_blocks), seed, depth, None, counts
            )
            for each in (RecurrentStateScheduler, AsyncScheduler)
        )
        request_ids = actual.keys() & expected.keys()
        assert len(request_ids) > 20
        for request_id in request_ids:
            assert actual[request_id] == expected[request_id], f"{seed=} {request_id=}"
    assert counts["multi-step"] > 10 * len(seeds)


def describe_blocks(scheduler, seed, depth, counts):
    """Yield after each call of random traffic the count of used blocks, and the cached prefixes."""
    pool = scheduler.kv_cache_manager.block_pool
    for event in harness.run_traffic(scheduler, seed, depth, counts):
        if len(event) == 2 and isinstance(event[0], dict):  # After `schedule`.
            yield pool.get_num_free_blocks(), {block.block_hash for block in pool.blocks}


@pytest.mark.parametrize("seeds", [range(1, 3), pytest.param(range(3, 30), marks=pytest.mark.slow)])
def test_the_fast_path_frees_and_caches_states_when_vllm_does(config, seeds):
    counts = Counter()
    for seed in seeds:
        # Nothing is evicted, because the order of the free blocks differs.
        actual, expected = (
            describe_blocks(create_scheduler(each, config, 400), seed, 1 + seed % 3, counts)
            for each in (RecurrentStateScheduler, AsyncScheduler)
        )
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert pair[0] == pair[1], f"{seed=} {index=}"
    assert counts["fast"] > counts["all"] / 5
