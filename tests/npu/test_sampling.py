"""The sampler's kernels on the NPU: top-k and top-p, and the ops that avoid the AI CPU."""

from types import SimpleNamespace

import pytest
import torch
import torch_npu
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.npu.fake_cann import instruments
from tests.npu.serving import needs_fake_cann
from tests.npu.test_rules import KERNELS
from vllm_plugin.compiler.self_check import SelfCheck
from vllm_plugin.devices.npu.sampler import NpuSampler, list_sampler_calls
from vllm_plugin.worker.top_k_top_p import apply_top_k_top_p
from vllm_plugin.worker.torch_kernels import gumbel_noise, indexing, philox

VOCAB_SIZE = 1500
INT64S = st.integers(-(2**63), 2**63 - 1)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.integers(0, 999),
    st.lists(st.tuples(st.integers(1, VOCAB_SIZE), st.floats(0.01, 1)), min_size=1, max_size=3),
    st.sampled_from(["top_k", "top_p", None]),
)
def test_the_filter_keeps_the_same_tokens_as_the_cpu_sampler(seed, rows, omitted):
    logits = 3 * torch.randn(len(rows), VOCAB_SIZE, generator=torch.Generator().manual_seed(seed))
    top_k, top_p = zip(*rows, strict=True)
    filters = {"top_k": torch.tensor(top_k).int(), "top_p": torch.tensor(top_p)}
    filters = [None if name == omitted else values for name, values in filters.items()]
    actual = NpuSampler.filter_logits(logits.npu(), *(x if x is None else x.npu() for x in filters))
    assert torch.equal(actual.cpu(), apply_top_k_top_p(logits, *filters))


@pytest.mark.parametrize("defect", [None, "k is capped at 1024", "p is ignored without k"])
def test_the_self_check_detects_a_wrong_filter(monkeypatch, defect):
    def run_operator(logits, p, k, original=torch_npu.npu_top_k_top_p):
        if defect == "k is capped at 1024" and k is not None:
            k = k.clamp(max=1024)
        is_ignored = defect == "p is ignored without k" and k is None
        return logits.clone() if is_ignored else original(logits, p, k)

    monkeypatch.setattr(torch_npu, "npu_top_k_top_p", run_operator)
    sampler, check = NpuSampler.__new__(NpuSampler), SelfCheck(KERNELS)
    sampler.sampling_states = SimpleNamespace(vocab_size=VOCAB_SIZE)
    calls = list_sampler_calls(sampler, torch.device("npu"))
    cases = [case for call in calls for case in check.create_cases(call, 1, 64, {})]
    assert list(check.run_cases(cases)) == (["top_k_top_p"] if defect else [])


@needs_fake_cann
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.tuples(INT64S, st.integers(0, 2**33)), min_size=1, max_size=4))
def test_random_numbers_equal_the_hosts_without_the_ai_cpu(pairs):
    def generate_numbers(seeds, positions):
        states = gumbel_noise.compute_hash_states(seeds, positions)
        noise = gumbel_noise.generate_uniform_noise(states, 300)
        return noise.tolist(), philox.generate_uniform(seeds, positions).tolist()

    inputs = torch.tensor(pairs).T.contiguous()
    with instruments.capture_activity() as activity:
        assert generate_numbers(*inputs.npu()) == generate_numbers(*inputs)
    assert activity.launches and not activity.ai_cpu_launches


@needs_fake_cann
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.tuples(INT64S, INT64S, st.booleans()), min_size=1, max_size=4))
def test_int64_entries_are_assigned_without_the_ai_cpu(rows):
    old, new, mask = (torch.tensor(column) for column in zip(*rows, strict=True))
    target, index = old.npu(), torch.arange(len(rows)).npu()
    with instruments.capture_activity() as activity:
        indexing.assign_where(target, index, new.npu(), mask.npu())
    assert torch.equal(target.cpu(), new.where(mask, old)) and not activity.ai_cpu_launches


@needs_fake_cann
@pytest.mark.parametrize(
    ("on_ai_cpu", "on_ai_core"),
    [
        (lambda x: x.int() >> 1, lambda x: x.int() // 2),
        (lambda x: x << 1, lambda x: x * 2),
        (lambda x: x // 2, lambda x: x % 2),
        (lambda x: x.cumsum(0), lambda x: x.cumsum(0, dtype=torch.int32)),
        (lambda x: torch.searchsorted(x, x), lambda x: indexing.find_segments(x, x)),
        (lambda x: x.clone().index_add_(0, x, x), lambda x: x.int().index_add_(0, x, x.int())),
        (lambda x: x.clone().scatter_(0, x, 1), lambda x: x.int().scatter_(0, x, 1)),
        (lambda x: x.expand(4, 4)[x[:, None], x], lambda x: x.expand(4, 4)[x, x]),
    ],
)
def test_the_fake_cann_counts_ai_cpu_launches(on_ai_cpu, on_ai_core):
    for function, expected_count in (on_ai_cpu, 1), (on_ai_core, 0):
        with instruments.capture_activity() as activity:
            function(torch.arange(4).npu())
        assert len(activity.ai_cpu_launches) == expected_count, activity.launches
