"""ModelSlim's layers without an engine: their arithmetic, NZ, and errors for damaged tensors."""

from contextlib import contextmanager

import pytest
import torch
import torch_npu
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.model_loader import get_model
from vllm.utils.network_utils import get_open_port
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from tests.npu.serving import MOE_SHAPE, count_warnings
from tests.support import modelslim
from tests.support.drafts import GLM_MOE
from vllm_plugin.devices.npu import int8_kernels, moe, weight_layout
from vllm_plugin.devices.npu.kernel_set import create_kernel_set
from vllm_plugin.devices.npu.modelslim.loading import prepare_checkpoint
from vllm_plugin.devices.npu.moe_check import check_moe_layers
from vllm_plugin.patches.start_errors import UnsupportedError

LAYER = "model.layers.0"
ATTENTION, EXPERT = f"{LAYER}.self_attn", f"{LAYER}.mlp.experts.1"
SHAPE = MOE_SHAPE | {"num_hidden_layers": 1, "num_experts": 2}


@pytest.fixture(scope="module")
def process_groups(model):
    """Initialise what a worker does before it constructs a model, for one rank."""
    config = EngineArgs(
        model("qwen3_moe", **SHAPE), skip_tokenizer_init=True
    ).create_engine_config()
    create_kernel_set().install("PrivateUse1")
    moe.NpuMoEMethod.register_override()
    with set_current_vllm_config(config):
        address = f"tcp://127.0.0.1:{get_open_port()}"
        init_worker_distributed_environment(config, 0, address, 0, "hccl")
    yield
    cleanup_dist_env_and_memory()


@pytest.fixture
def load_model(process_groups, configure):
    """Return a function that loads the model in a directory, without an engine."""

    def load(directory, **options):
        config = configure(model_directory=directory, enforce_eager=True, **options)
        with set_current_vllm_config(config), prepare_checkpoint(config):
            return get_model(vllm_config=config)

    return load


@contextmanager
def edit_tensors(directory):
    """Yield the tensors of the checkpoint in `directory`, and save them afterwards."""
    tensors = modelslim.load_tensors(directory)
    yield tensors
    modelslim.save_tensors(directory, tensors)


def compute_static_output(tensors, name, x):
    """Return the output of the W8A8 layer `name`, by the formula in ModelSlim's manual."""
    scale, offset = tensors[f"{name}.input_scale"], tensors[f"{name}.input_offset"]
    deq_scale = tensors[f"{name}.deq_scale"]
    if deq_scale.dtype == torch.int64:
        deq_scale = deq_scale.view(torch.float32)[::2]
    rows = (x / scale + offset).round().clamp(-128, 127)
    return (rows @ tensors[f"{name}.weight"].float().T + tensors[f"{name}.quant_bias"]) * deq_scale


@pytest.mark.parametrize(("saved", "served"), [("bfloat16", "float16"), ("float16", "bfloat16")])
def test_a_static_layer_follows_the_formula_in_either_dtype(
    model, tmp_path, load_model, saved, served
):
    source = model("qwen3_moe", **SHAPE)
    directory, _ = modelslim.save_modelslim(
        source, tmp_path, {"self_attn": "W8A8"}, ["input_layernorm"], saved
    )
    tensors = modelslim.load_tensors(directory)
    assert tensors[f"{ATTENTION}.q_proj.input_offset"].abs() > 5
    layer = load_model(directory, dtype=served).get_submodule(f"{ATTENTION}.qkv_proj")
    # On the quantisation grid, so that no rounding of the scale changes an integer.
    steps = torch.randint(-60, 60, (9, 192), generator=torch.Generator().manual_seed(0))
    x = steps * tensors[f"{ATTENTION}.q_proj.input_scale"]
    parts = [compute_static_output(tensors, f"{ATTENTION}.{name}_proj", x) for name in "qkv"]
    actual, _ = layer(x.to("npu", getattr(torch, served)))
    tolerance = 2e-3 if served == "float16" else 1.2e-2
    torch.testing.assert_close(
        actual.cpu().float(), torch.cat(parts, 1), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{ATTENTION}.k_proj.input_scale", lambda x: 2 * x, "qkv_proj .* input_scale differs"),
        (f"{ATTENTION}.o_proj.input_scale", torch.zeros_like, r"o_proj.input_scale is 0"),
        (f"{ATTENTION}.o_proj.input_offset", lambda x: x + 0.5, r"o_proj.input_offset is .*\.5"),
        (f"{ATTENTION}.o_proj.deq_scale", lambda x: x / 0, r"o_proj.deq_scale.* infinity"),
        (f"{ATTENTION}.o_proj.weight", lambda x: x[:, :64], r"o_proj.weight .*\[192, 64\]"),
        (f"{EXPERT}.up_proj.weight_offset", torch.ones_like, "w13_weight_offset is not zero"),
        (f"{EXPERT}.down_proj.weight_scale", None, r"lacks .*experts.w2_weight_scale"),
    ],
)
def test_a_bad_tensor_is_named(model, tmp_path, load_model, name, change, message):
    types = {"self_attn": "W8A8", "": "W4A8_DYNAMIC"}
    directory, _ = modelslim.save_modelslim(model("qwen3_moe", **SHAPE), tmp_path, types)
    with edit_tensors(directory) as tensors:
        tensor = tensors.pop(name)
        tensors |= {name: change(tensor)} if change else {}
    with pytest.raises(UnsupportedError, match=message):
        load_model(directory)


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ({"k_proj": "W8A8_DYNAMIC"}, "k_proj.weight is 'W8A8_DYNAMIC'.* one type"),
        ({"down_proj": "W8A8_DYNAMIC"}, "down_proj.weight is 'W8A8_DYNAMIC'.* one type"),
        ({r"experts\.0": "W4A8_DYNAMIC", "": "W8A8_DYNAMIC"}, r"experts\.0.*experts\.1.* one type"),
    ],
)
def test_merged_weights_of_two_types_are_named(model, tmp_path, load_model, types, message):
    directory, _ = modelslim.save_modelslim(model("qwen3_moe", **SHAPE), tmp_path, types)
    with pytest.raises(UnsupportedError, match=message):
        load_model(directory)


@pytest.mark.slow
def test_a_bias_that_the_norm_cannot_take_is_named(model, tmp_path, load_model):
    source = model("gemma3_text", num_hidden_layers=1)
    directory, _ = modelslim.save_modelslim(source, tmp_path, {}, ["input_layernorm"])
    with pytest.raises(UnsupportedError, match=f"{LAYER}.input_layernorm.bias"):
        load_model(directory)


def test_weights_stay_in_nd_if_the_matmul_is_wrong_in_nz(
    model, tmp_path, load_model, monkeypatch, log
):
    def int8_linear(x, token_scale, weight, *rest, original=int8_kernels.int8_linear):
        is_nz = torch_npu.get_npu_format(weight) == weight_layout.NZ_FORMAT
        return original(x, token_scale, weight, *rest) * (1.1 if is_nz else 1)

    directory, _ = modelslim.save_modelslim(model("qwen3_moe", **SHAPE), tmp_path, {"": "W8A8_MIX"})
    weight_layout.check_nz_matmuls(torch.bfloat16, torch.device("npu"))
    monkeypatch.setattr(int8_kernels, "int8_linear", int8_linear)
    monkeypatch.setattr(
        weight_layout, "_find_nz_failure", weight_layout._find_nz_failure.__wrapped__
    )
    weights = dict(load_model(directory).named_parameters())
    is_nz = {
        name.rpartition(".")[2]: torch_npu.get_npu_format(weight) == weight_layout.NZ_FORMAT
        for name, weight in weights.items()
        if weight.dtype == torch.int8
    }
    assert is_nz == {"weight": False, "w13_weight": True, "w2_weight": True}
    assert count_warnings(log, "int8_linear", "NZ", "ND") == 2
    with pytest.raises(ValueError, match="int8_linear"):
        weight_layout.check_nz_matmuls(torch.bfloat16, torch.device("npu"))


@pytest.mark.slow
@pytest.mark.parametrize("layer_type", ["FLOAT", "W4A8_DYNAMIC"])
def test_loaded_experts_pass_their_check(model, tmp_path, load_model, log, layer_type):
    directory, _ = modelslim.save_modelslim(model("qwen3_moe", **SHAPE), tmp_path, {"": layer_type})
    check_moe_layers([load_model(directory)])
    assert count_warnings(log, "self-check") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("mixtral", {"num_local_experts": 2}),
        ("qwen2_moe", SHAPE | {"shared_expert_intermediate_size": 64}),
        ("glm4_moe", GLM_MOE | {"first_k_dense_replace": 0}),
        ("phi3", {"head_dim": 48}),
    ],
)
def test_every_quantised_weight_of_other_families_loads(model, tmp_path, load_model, family, shape):
    source, types = model(family, **shape | {"num_hidden_layers": 1}), {"": "W4A8_DYNAMIC"}
    directory, _ = modelslim.save_modelslim(source, tmp_path, types)

    def count_values(tensors):
        weights = (x for x in tensors if x.dtype == torch.int8)
        cast = (
            weight_layout.cast_to_format(x.data.npu(), weight_layout.ND_FORMAT) for x in weights
        )
        return sum((x.cpu().flatten().long() + 128).bincount(minlength=256) for x in cast).tolist()

    expected = count_values(modelslim.load_tensors(directory).values())
    assert count_values(load_model(directory).parameters()) == expected
