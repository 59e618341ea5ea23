"""MoE models with the CUDA worker and kernels, through real vLLM, against Transformers."""

from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.fp8 import cutlass
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import unlock_workspace

from tests.cuda.engine.interpreted_engine import use_cuda_worker_on_cpu
from tests.cuda.engine.test_models import (
    BATCHES,
    LAYERS,
    MAX_ERROR,
    SCALE,
    SHAPE,
    count_launches,
    get_matches,
    start_engine,
)
from tests.kernels.cuda.operands import INTERPRETED, assert_close
from tests.support.architectures import SHAPES
from tests.support.engines import (
    GREEDY,
    assert_greedy_tokens,
    assert_serves_after_reload,
    compute_logprob_errors,
    create_prompts,
    generate_tokens,
    get_build_counts,
    get_report,
    get_worker,
)
from tests.support.fp8_moe import save_fp8_moe
from tests.support.models import save_random_model
from vllm_plugin.devices.cuda import moe
from vllm_plugin.devices.cuda.kernel_set import MIN_FP8_CAPABILITY
from vllm_plugin.devices.cuda.kernels import moe_tilings
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.fx.values import TensorSpec
from vllm_plugin.ops import moe_layer
from vllm_plugin.ops.fp8 import MATMUL_RTOL

MOE_SHAPE = SHAPE | {"moe_intermediate_size": 32 * SCALE, "intermediate_size": 32 * SCALE}
FAMILIES = {name: SHAPES[name] | MOE_SHAPE for name in ("qwen3_moe", "mixtral", "granitemoe")}
FAMILIES["glm4_moe"] = SHAPES["glm4_moe"] | MOE_SHAPE | {"first_k_dense_replace": 0}
FAMILIES["qwen2_moe"] = SHAPES["qwen3_moe"] | MOE_SHAPE | {"shared_expert_intermediate_size": 48}
FAMILIES["qwen2_moe"] |= {"norm_topk_prob": False, "head_dim": 48}
QWEN3_MOE = FAMILIES["qwen3_moe"]
# Relative noise on a router's input, several times the error of a float16 forward pass.
ROUTER_NOISE = 5e-3
# For the mean over log-probabilities. Transformers does not quantise the inputs of FP8 layers.
MAX_FP8_ERROR = 0.15


@pytest.fixture(autouse=True, scope="module")
def cuda_worker(interpreted):
    """Without a GPU, run the CUDA worker in the interpreter."""
    # The interpreter's time is proportional to the number of programs.
    large_tiles = moe_tilings.MoeTiling(128, 64, 2, 3, 128, 32, 4, 3, 0)
    changes = [
        use_cuda_worker_on_cpu(),
        # The CPU's MoE method leaves the weights as they are.
        patch.dict(moe_layer.ROW_ORDERS, OOT=(0, False)),
        patch.object(moe_tilings, "get_default_tiling", lambda *_: large_tiles),
    ]
    with ExitStack() as stack:
        for change in changes if interpreted else ():
            stack.enter_context(change)
        yield


def save_moe_model(directory, family, **overrides):
    """Save a model of `family`. Transformers' score bias is a buffer, which would stay zero."""
    save_random_model(directory, family, **FAMILIES[family] | overrides)
    weights = load_file(path := Path(directory, "model.safetensors"))
    for name in filter(lambda name: name.endswith("e_score_correction_bias"), weights):
        weights[name] = torch.randn_like(weights[name]) * 0.2
    save_file(weights, path, {"format": "pt"})
    return str(directory)


@torch.no_grad()
def has_near_tie(reference, prompt):
    """Return whether rounding could change the first new token, or the experts of any token."""
    is_stable, generator = [], torch.Generator().manual_seed(0)

    def check_router(router, inputs, outputs):
        rows = inputs[0].flatten(0, -2).repeat(32, 1)
        noise = torch.randn(rows.shape, generator=generator) * ROUTER_NOISE
        *_, indices = router.forward(rows * (1 + noise))
        is_stable.append(indices.sort().values.equal(outputs[-1].sort().values.repeat(32, 1)))

    best = reference(torch.tensor([prompt])).logits[0, -1].topk(2)
    with ExitStack() as stack:
        for module in reference.modules():
            if type(module).__name__.endswith("Router"):
                stack.enter_context(module.register_forward_hook(check_router))
        reference(torch.tensor([[*prompt, best.indices[0].item()]]))
    assert len(is_stable) == reference.config.num_hidden_layers
    return not all(is_stable) or best.values[0] - best.values[1] < 2 * MAX_ERROR


def find_prompt_without_near_tie(reference, length):
    """Return the first seeded prompt of `length` tokens that has no near tie in `reference`."""
    prompts = (create_prompts(length, seed=seed)[0] for seed in range(200))
    return next(prompt for prompt in prompts if not has_near_tie(reference, prompt))


def assert_logprobs_match(llm, batches=BATCHES):
    """Compare every request with Transformers, on prompts that have no near tie there."""
    reference = AutoModelForCausalLM.from_pretrained(
        llm.model_config.model, dtype=torch.float32, attn_implementation="eager", use_kernels=False
    )
    for lengths in batches:
        prompts = [find_prompt_without_near_tie(reference, length) for length in lengths]
        assert compute_logprob_errors(llm, prompts, 2).max() < MAX_ERROR


def assert_every_layer_is_fused(llm, layer_count=LAYERS):
    """Assert that `moe_add` matched each layer in the ranges up to 16 tokens, and in no other."""
    for entry in get_report(llm)["ranges"]:
        expected = layer_count if entry["end"] <= 16 else 0
        assert entry["matches"]["moe_add"] == expected, entry["declined"]["moe_add"]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_takes_six_launches_and_matches_transformers(tmp_path, interpreted, family):
    with start_engine(save_moe_model(tmp_path, family)) as llm:
        assert_every_layer_is_fused(llm)
        assert_logprobs_match(llm)
        for batch_size, matmul in [(1, "one_token"), (3, "tensor_core")] if interpreted else ():
            launches = count_launches(llm, interpreted, [1] * batch_size, 2)
            expected = dict.fromkeys(["decode", "router", "gate_up", "down"], LAYERS)
            # The final norm is the only separate one.
            assert launches.items() >= (expected | {"rows": 1}).items()
            assert launches[matmul] // LAYERS == 2
        assert get_report(llm)["built_after_ready"] == {}
        assert_both_timed_sides_agree(llm)


@pytest.mark.skipif(INTERPRETED, reason="vLLM's MoE kernels need a GPU")
def test_no_prefill_size_compiles_an_expert_kernel(tmp_path):
    directory = save_moe_model(tmp_path, "qwen3_moe", max_position_embeddings=768)
    with start_engine(directory, max_num_batched_tokens=700, max_model_len=768) as llm:
        for length in range(2, 700, 13):
            generate_tokens(llm, create_prompts(length, seed=length), 1)
        assert get_report(llm)["built_after_ready"] == {}


def assert_padding_follows_the_batch(llm):
    """Decode in full-step graphs, in which a row changes between padding and a request."""
    prompts, options = create_prompts(2, 1, 1), [GREEDY | {"max_tokens": n} for n in (2, 3, 4)]
    for prompt, tokens in zip(prompts, generate_tokens(llm, prompts, 4, *options), strict=True):
        assert_greedy_tokens(llm.model_config.model, prompt, tokens, MAX_ERROR)


def assert_both_timed_sides_agree(llm, rtol=5e-3):
    """Assert that the launches that kernel selection times compute the same layer."""
    worker = get_worker(llm)
    layers = worker.vllm_config.compilation_config.static_forward_context
    info = next(x for x in map(moe_layer.describe_moe_layer, layers.values()) if type(x) is not str)
    specs = info.routing._asdict() | info.layout._asdict() | {"residual": None, "factor": 1.0}
    specs["x"] = TensorSpec.from_shape((3, info.hidden_size), torch.float16, worker.device)
    specs["logits"] = TensorSpec.from_shape((3, specs["num_experts"]), torch.float32, worker.device)
    unlock_workspace()  # As at the time of kernel selection. No step may have run vLLM's experts.
    with torch.inference_mode():
        ours, theirs = moe.bind_layers(worker.vllm_config, layers, specs)
        assert len(ours) == len(theirs) == LAYERS
        shared, routed = theirs[0]()
        assert_close(ours[0](), routed if shared is None else routed + shared, rtol)


@pytest.mark.slow
def test_layers_share_a_piece_and_the_cache_follows_their_properties(tmp_path):
    directory = save_moe_model(tmp_path, "qwen3_moe", num_hidden_layers=4)
    options = {"compilation": {"cudagraph_mode": "NONE"}, "max_num_batched_tokens": 4}
    with start_engine(directory, **options) as llm:
        # The first piece, the last, one for all between, and the stitching graph.
        assert {len(entry["code"]) for entry in get_report(llm)["ranges"]} == {4}
    with start_engine(directory, **options) as llm:
        assert get_build_counts(get_report(llm)) == (0, 0)
        assert_every_layer_is_fused(llm, 4)
        assert_logprobs_match(llm, [[1], [2, 1]])
    # As if vLLM had chosen another backend, with the same model and settings.
    with patch.dict(moe_layer.ROW_ORDERS, clear=True), start_engine(directory, **options) as llm:
        assert get_report(llm)["traces"] == 0
        assert "weight layout" in get_report(llm)["ranges"][0]["declined"]["moe_add"]
        assert not any("moe_add" in matches for matches in get_matches(llm))
        assert_logprobs_match(llm, [[1], [2, 1]])


@pytest.mark.slow
def test_graphs_follow_the_padding_and_reloaded_experts(model):
    with start_engine(model("qwen3_moe", **QWEN3_MOE)) as llm:
        assert_every_layer_is_fused(llm)
        assert_padding_follows_the_batch(llm)
        assert_serves_after_reload(llm, model("qwen3_moe", seed=1, **QWEN3_MOE), MAX_ERROR)


@pytest.fixture
def fp8_backends(monkeypatch):
    """Make the interpreter's engine load FP8 weights for vLLM's Triton experts and CUTLASS."""
    if query_device().capability < MIN_FP8_CAPABILITY:
        pytest.skip("the GPU has no FP8")
    if INTERPRETED:
        monkeypatch.setattr(type(current_platform), "supports_fp8", lambda *_: True)
        monkeypatch.setattr(TritonExperts, "_supports_current_device", lambda: True)
        monkeypatch.setattr(cutlass, "CUTLASS_BLOCK_FP8_SUPPORTED", True)
        kernels = [cutlass.CutlassFp8BlockLinearKernel]
        monkeypatch.setitem(linear._POSSIBLE_FP8_BLOCK_KERNELS, current_platform._enum, kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scaling"),
    [("qwen3_moe", "tensor"), ("glm4_moe", "channel"), ("glm4_moe", "block")],
)
def test_fp8_experts_match_their_dequantised_weights(tmp_path, fp8_backends, family, scaling):
    shape = {"hidden_size": 256, "moe_intermediate_size": 128}
    original = save_moe_model(tmp_path / "original", family, **shape)
    directory, reference = save_fp8_moe(original, tmp_path, scaling)
    # vLLM's FP8 experts, which serve larger batches, need a GPU.
    with start_engine(directory, max_num_batched_tokens=16) as llm:
        assert_every_layer_is_fused(llm)
        errors = compute_logprob_errors(llm, create_prompts(5, 1, 9), 2, reference=reference)
        assert errors.mean() < MAX_FP8_ERROR
        if not INTERPRETED:
            assert_both_timed_sides_agree(llm, MATMUL_RTOL)


@pytest.mark.skipif(INTERPRETED, reason="vLLM's FP8 kernels need a GPU")
@pytest.mark.parametrize("scaling", ["block", pytest.param("channel", marks=pytest.mark.slow)])
def test_a_fully_quantised_model_serves_every_range(tmp_path, fp8_backends, scaling):
    # With every expert selected, quantisation errors cannot change the routing.
    original = save_moe_model(tmp_path / "original", "qwen3_moe", num_experts_per_tok=6)
    directory, reference = save_fp8_moe(original, tmp_path, scaling, includes_attention=True)
    with start_engine(directory, dtype="bfloat16") as llm:
        assert get_report(llm)["pipeline"] == "splice"
        assert_every_layer_is_fused(llm)
        layer = get_worker(llm).get_model().model.layers[0].self_attn.qkv_proj
        # FlashInfer's kernel for block scales quantises its input itself.
        if scaling == "block" and layer.quant_method.fp8_linear.apply_input_quant:
            for entry in get_report(llm)["ranges"]:
                counts = (n for rule, n in entry["matches"].items() if rule.endswith("group_fp8"))
                assert sum(counts) == LAYERS, entry["declined"]
        for lengths in BATCHES:
            errors = compute_logprob_errors(llm, create_prompts(*lengths), 2, reference=reference)
            assert errors.mean() < MAX_FP8_ERROR
