"""Models with MLA and with grouped routing on the NPU platform, against Transformers."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.npu.costs import record_decode_steps
from tests.npu.serving import (
    TOLERANCE,
    compute_workload_error,
    count_warnings,
    get_matches,
    needs_fake_cann,
    open_npu_engine,
)
from tests.support import decode_checks, deepseek
from tests.support.architectures import SHAPES
from tests.support.engines import (
    GREEDY,
    create_prompts,
    generate_tokens,
    get_build_counts,
    get_report,
    get_worker,
)
from tests.support.graphs import assert_tensors_close
from tests.support.models import LAYERS
from vllm_plugin.devices.moe import Routing
from vllm_plugin.devices.npu import moe
from vllm_plugin.devices.npu.attention import BLOCK_SIZE, NpuMetadata, SeqLengths
from vllm_plugin.devices.npu.latent_attention import (
    MAX_QUERY_TOKENS,
    NpuLatentAttention,
    split_queries,
)
from vllm_plugin.ops.attention import build_block_table
from vllm_plugin.ops.check_spec import CheckRequest
from vllm_plugin.ops.latent_attention import LATENT_ATTENTION

RULE, DEVICE = "latent_rope_kv_write", torch.device("npu", 0)
# With every expert selected, no rounding changes the routing, so each token can be compared.
ALL_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}


@pytest.mark.slow
class TestDeepseekV3:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tmp_path_factory):
        """Yield an engine whose KV cache has five blocks."""
        directory = deepseek.save_deepseek(tmp_path_factory.mktemp("v3"), **ALL_EXPERTS)
        # Capturing 160 tokens writes to a block that requests use.
        sizes = {"prefill_cudagraph_capture_token_sizes": [16, 160]}
        with open_npu_engine(directory, num_gpu_blocks_override=6, compilation_config=sizes) as llm:
            yield llm

    def test_the_routing_scale_is_fused_with_the_add_of_the_shared_experts(self, llm):
        (entry,) = get_report(llm)["ranges"]
        assert entry["matches"]["scaled_add"] == LAYERS - 1, entry["declined"].get("scaled_add")

    def test_decode_steps_are_full_steps(self, llm):
        decode_checks.assert_decodes_in_full_steps(llm, create_prompts(125, 3, 9), 8)

    @needs_fake_cann
    def test_a_decode_step_never_synchronizes(self, llm):
        steps = record_decode_steps(llm, create_prompts(125, 4), GREEDY, step_count=6)
        assert steps and not any(step.syncs + step.ai_cpu_launches for step in steps)

    def test_a_cached_prefix_is_reused(self, llm):
        decode_checks.assert_serves_cached_prefix(llm, 260, TOLERANCE)

    def test_preempted_requests_resume(self, llm):
        decode_checks.assert_resumes_after_preemption(
            llm, create_prompts(120, 125, 122), 12, TOLERANCE
        )

    def test_a_new_block_does_not_keep_a_nan(self, llm):
        llm.reset_prefix_cache()
        with torch.inference_mode():
            for cache in get_worker(llm).model_runner.kv_caches:
                cache.fill_(torch.nan)
        decode_checks.assert_serves_cached_prefix(llm, 140, TOLERANCE)

    def test_recapture_keeps_the_cache(self, llm):
        def move_weight(model):
            weight = model.model.layers[0].self_attn.kv_b_proj.weight
            weight.data = weight.data.clone()

        generate_tokens(llm, create_prompts(130), 2)
        runner = get_worker(llm).model_runner
        # Block 0 is the null block.
        parts = [part[1:] for part in NpuLatentAttention.split_cache(runner.kv_caches[0])]
        snapshots, recapture_model = [], runner.recapture_model

        def recapture_between_snapshots():
            snapshots.append([part.cpu() for part in parts])
            recapture_model()
            snapshots.append([part.cpu() for part in parts])

        with patch.object(runner, "recapture_model", recapture_between_snapshots):
            llm.apply_model(move_weight)
            generate_tokens(llm, create_prompts(3), 2)  # The next step detects the move.
        before, after = snapshots
        torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("deepseek_v3", "both"),
        ("deepseek_v3", "eager"),
        ("deepseek_v2", "piecewise"),
        ("glm4_moe_lite", "full decode"),
    ],
)
def test_mla_matches_transformers(family, mode, tmp_path, log):
    with open_npu_engine(deepseek.save_deepseek(tmp_path, family), mode) as llm:
        assert compute_workload_error(llm) < TOLERANCE
        assert count_warnings(log, "check") == 0
        if mode != "eager":
            assert get_matches(get_report(llm))[0][RULE] == LAYERS
            assert get_report(llm)["built_after_ready"] == {}


@pytest.mark.slow
def test_a_warm_start_traces_and_builds_nothing(tmp_path):
    directory = deepseek.save_deepseek(tmp_path, num_hidden_layers=2)
    for is_warm in False, True:
        # Without a given size, the worker measures the attention's workspace.
        with open_npu_engine(directory, kv_cache_memory_bytes=None) as llm:
            assert (get_build_counts(get_report(llm)) == (0, 0)) == is_warm
            assert compute_workload_error(llm) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("glm4_moe", SHAPES["glm4_moe"]),
        ("ernie4_5_moe", {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 64}),
    ],
)
def test_other_routings_match_transformers(model, family, shape):
    with open_npu_engine(model(family, **shape | {"head_dim": 48})) as llm:
        assert compute_workload_error(llm) < TOLERANCE


@pytest.mark.parametrize("num_heads", [5, 128])
@pytest.mark.parametrize("query_lens", [(1, 1), (1, 37)], ids=["decode", "mixed"])
def test_the_layer_matches_attention_over_expanded_keys(num_heads, query_lens):
    torch.manual_seed(0)
    batch = [CheckRequest(*request) for request in zip((130, 140), query_lens, strict=True)]
    table, ends = build_block_table(batch, BLOCK_SIZE), [1, sum(query_lens)]
    entries = torch.randn(5, BLOCK_SIZE, 576).half()
    query = torch.randn(ends[-1], num_heads, 8 + 64).half()
    weight = (torch.randn(num_heads * (8 + 16), 512) / 512**0.5).half()
    expected = query.new_empty(ends[-1], num_heads, 16)
    indices = table, torch.tensor([0, *ends]), torch.tensor([130, 140])
    LATENT_ATTENTION.reference(query, entries, weight, *indices, 0.125, expected)
    layer = NpuLatentAttention(
        num_heads=num_heads, head_size=576, scale=0.125, num_kv_heads=1, kv_lora_rank=512
    )
    metadata = split_queries(NpuMetadata(table.to(DEVICE), SeqLengths(ends, [130, 140])))
    cache, output = layer.create_cache(entries.to(DEVICE)), torch.zeros_like(expected).to(DEVICE)
    layer.forward_latent(query.to(DEVICE), cache, weight.to(DEVICE), metadata, output)
    assert_tensors_close([output.cpu()], [expected])


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("num_experts", "top_k", "groups"), [(256, 8, (8, 4)), (64, 6, (1, 1)), (12, 2, (3, 1))]
)
def test_the_sigmoid_operator_routes_as_vllm_does(num_experts, top_k, groups, has_bias):
    routing = Routing(top_k, True, "sigmoid", 2.5, True, *groups)
    assert moe.check_sigmoid_routing(routing, num_experts, has_bias, DEVICE)


@needs_fake_cann
def test_groups_that_the_sigmoid_operator_rejects_are_routed_in_torch(log):
    routing = Routing(2, True, "sigmoid", 1.0, True, num_expert_group=4, topk_group=2)
    assert not moe.check_sigmoid_routing(routing, 8, True, DEVICE)
    assert count_warnings(log, "npu_moe_gating_top_k") == 1


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 70)), min_size=1, max_size=4))
def test_split_rows_keep_each_query_at_its_position(requests):
    ends = torch.tensor([length for _, length in requests]).cumsum(0).tolist()
    table = torch.arange(len(requests), dtype=torch.int32, device=DEVICE)[:, None]
    rows = split_queries(NpuMetadata(table, SeqLengths(ends, [sum(r) for r in requests])))
    starts, positions = [0, *rows.lengths.query_ends], []
    for row, (request,) in enumerate(rows.block_table.tolist()):
        length, kv_length = starts[row + 1] - starts[row], rows.lengths.kv_lengths[row]
        assert 1 <= length <= MAX_QUERY_TOKENS
        positions += [(request, position) for position in range(kv_length - length, kv_length)]
    expected = [
        (i, context + n) for i, (context, count) in enumerate(requests) for n in range(count)
    ]
    assert positions == expected
