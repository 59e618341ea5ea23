"""Archives of pieces compiled by Inductor. As a program, this module loads and runs one."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.fx import GraphModule
from vllm.utils.torch_utils import LayerName

from tests.support import REPOSITORY_ROOT
from tests.support.graphs import (
    assert_tensors_close,
    clone_tensors,
    get_cpu_kernels,
    trace_function,
)
from tests.support.marks import cpu_only
from vllm_plugin.compiler import inductor
from vllm_plugin.compiler.cache.scratch import get_scratch_directory
from vllm_plugin.compiler.inductor_archive import load_archive
from vllm_plugin.compiler.split import split_graph
from vllm_plugin.fx.values import get_value, is_size
from vllm_plugin.ops import fused
from vllm_plugin.ranges import TokenRange

pytestmark = cpu_only
COMPILE_RANGE, WIDTH = TokenRange(1, 40), 24
# Token counts and layer names that differ from those of the traced call.
CALLS = [(1, "layers.7"), (2, "layers.3"), (17, "layers.12"), (40, "layers.7")]


@torch.library.custom_op("splice_tests::scale_by_layer_index", mutates_args=())
def scale_by_layer_index(x: torch.Tensor, layer: LayerName) -> torch.Tensor:
    """Multiply `x` by the index at the end of the name `layer`."""
    return x * int(layer.value.rpartition(".")[2])


scale_by_layer_index.register_fake(lambda x, layer: torch.empty_like(x))


def run_step(x, residual, weight, layer):
    """Mutate `residual`, and return a result, a view of it and a view of an input."""
    residual.add_(x.tanh())
    normed = torch.ops.vllm_ir.rms_norm.default(residual, weight, 1e-6, None)
    y = scale_by_layer_index(fused.SILU_MUL.target(normed), layer)
    return y, y[:, 2:5], x[:, 4:].t()


def get_factors(config):
    """Return the factors of an archive's cache key on the CPU."""
    return inductor.get_cache_factors(config, get_cpu_kernels())


def create_arguments(num_tokens, layer):
    """Return the arguments of `run_step` by name, seeded by `num_tokens`."""
    torch.manual_seed(num_tokens)
    x, residual = torch.randn(2, num_tokens, WIDTH)
    return {"x": x.clone(), "residual": residual.clone(), "weight": x[0] + 2, "layer": layer}


def create_piece(compile_range):
    """Return the piece, its hints, and the name of the `run_step` argument for each input."""
    layer = LayerName("layers.2")
    tensors = list(create_arguments(5, layer).values())[:-1]
    traced, _ = trace_function(
        lambda x, residual, weight: run_step(x, residual, weight, layer), tensors, {0: 0, 1: 0}
    )
    module = traced.copy_module(compile_range.single_size)
    (piece,) = split_graph(module.graph, []).pieces.values()
    values = map(get_value, piece.graph.find_nodes(op="placeholder"))
    argument_names = [
        "num_tokens" if is_size(value) else "layer" if value == layer else name[2:-1]
        for name, value in zip(piece.input_names, values, strict=True)
    ]
    return GraphModule(module, piece.graph), traced.shapes.hints, argument_names


def call_piece(piece, argument_names, num_tokens, layer):
    """Call `piece` on new arguments, and return `x`, `residual` and the results."""
    inputs = create_arguments(num_tokens, LayerName(layer))
    results = piece(*({**inputs, "num_tokens": num_tokens}[name] for name in argument_names))
    return inputs["x"], inputs["residual"], results


def assert_computes_step(call_result, num_tokens, layer):
    """Assert that `call_result` has the values, the mutation and the aliasing of `run_step`."""
    x, residual, results = call_result
    inputs = create_arguments(num_tokens, LayerName(layer))
    assert_tensors_close([*results, residual], [*run_step(**inputs), inputs["residual"]])
    assert results[1].data_ptr() == results[0][:, 2:].data_ptr()
    assert results[2].data_ptr() == x[:, 4:].data_ptr()


@pytest.fixture(scope="module")
def compiled(model, tmp_path_factory):
    """Compile one piece, with the process's Inductor and Triton caches in `caches`."""
    from vllm.config import ModelConfig, VllmConfig

    config = VllmConfig(ModelConfig(model("qwen3"), skip_tokenizer_init=True))
    module, hints, argument_names = create_piece(COMPILE_RANGE)
    caches = tmp_path_factory.mktemp("caches")
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("TORCHINDUCTOR_CACHE_DIR", str(caches))
        environment.delenv("TRITON_CACHE_DIR", raising=False)
        before = get_factors(config)
        piece, archive = inductor.compile_piece(module, COMPILE_RANGE, hints, config)
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(caches)
        assert "TRITON_CACHE_DIR" not in os.environ
    return SimpleNamespace(
        piece=piece,
        archive=archive,
        argument_names=argument_names,
        config=config,
        factors=before,
        caches=caches,
    )


@pytest.mark.parametrize(("num_tokens", "layer"), CALLS)
def test_a_compiled_piece_is_correct_over_its_range(compiled, num_tokens, layer):
    assert_computes_step(
        call_piece(compiled.piece, compiled.argument_names, num_tokens, layer), num_tokens, layer
    )


def test_compilation_writes_only_to_the_scratch_directory(compiled):
    assert not list(compiled.caches.iterdir())
    assert list(get_scratch_directory().glob("precompiled_headers/*.gch"))
    assert get_factors(compiled.config) == compiled.factors


def test_an_archive_contains_no_paths_except_torch_headers(compiled):
    paths = re.findall(rb"(?<![\w.])/[\w.-]{2,}/[\w./-]{4,}", compiled.archive)
    assert not [path for path in paths if b"/torch/include/" not in path]


def test_another_process_loads_the_archive_without_a_compiler(compiled, tmp_path):
    bin_directory, home, temporary_directory = directories = [
        tmp_path / name for name in ("bin", "home", "tmp")
    ]
    for directory in directories:
        directory.mkdir()
    for name in ("g++", "gcc", "c++", "cc"):
        (bin_directory / name).write_text(
            f'#!/bin/sh\necho "$@" >> {tmp_path}/compiler_calls\nexit 1\n'
        )
        (bin_directory / name).chmod(0o700)
    environment = {name: value for name, value in os.environ.items() if "CACHE_DIR" not in name}
    environment |= {
        "HOME": str(home),
        "TMPDIR": str(temporary_directory),
        "CXX": str(bin_directory / "g++"),
    }
    environment["PATH"] = f"{bin_directory}{os.pathsep}{environment['PATH']}"
    exchange_path = tmp_path / "exchange.pt"
    torch.save((compiled.archive, compiled.argument_names, compiled.config), exchange_path)
    subprocess.run(
        [sys.executable, "-m", "tests.integration.test_inductor", exchange_path],
        cwd=REPOSITORY_ROOT,
        env=environment,
        check=True,
    )
    call_results, trace_count, factors = torch.load(exchange_path)
    for call_result, (num_tokens, layer) in zip(call_results, CALLS, strict=True):
        assert_computes_step(call_result, num_tokens, layer)
    assert (trace_count, factors) == (0, compiled.factors)
    assert not (tmp_path / "compiler_calls").exists()
    assert not [path for path in temporary_directory.rglob("*") if path.is_file()]


def test_an_archive_for_another_thread_count_is_rejected(compiled):
    num_threads = torch.get_num_threads()
    torch.set_num_threads(num_threads + 1)
    try:
        assert get_factors(compiled.config)["threads"] == num_threads + 1
        with pytest.raises(ValueError, match=f"'threads': {num_threads}"):
            load_archive(compiled.archive)
    finally:
        torch.set_num_threads(num_threads)


def test_with_the_cache_disabled_there_is_no_archive(compiled, monkeypatch):
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    module, hints, argument_names = create_piece(COMPILE_RANGE)
    with torch.compiler.config.patch(force_disable_caches=True):
        piece, archive = inductor.compile_piece(module, COMPILE_RANGE, hints, compiled.config)
    assert archive is None
    assert_computes_step(call_piece(piece, argument_names, *CALLS[2]), *CALLS[2])


def compile_without_archive(module, config):
    """Compile `module` for four tokens, assert that it has no archive, and return it."""
    piece, archive = inductor.compile_piece(module, TokenRange(4, 4), {}, config)
    assert archive is None
    return piece


def test_a_piece_with_a_tensor_constant_runs_but_has_no_archive(compiled, log):
    x, weight = torch.randn(2, 4, 4)
    traced, _ = trace_function(lambda x: x @ x, [x], {})
    module = traced.copy_module()
    module.register_buffer("weight", weight)
    (product,) = module.graph.output_node().all_input_nodes
    with module.graph.inserting_before(product):
        product.update_arg(1, module.graph.get_attr("weight"))
    module.recompile()
    assert_tensors_close(compile_without_archive(module, compiled.config)(x), [x @ weight])
    assert "constant weight" in log.text


@torch.compiler.allow_in_graph
def square_matrix(x):
    """Return `x @ x`. Dynamo does not trace this function, but Inductor inlines it."""
    return x @ x


LIBRARY = torch.library.Library("splice_tests", "FRAGMENT")
LIBRARY.define("square_matrix(Tensor x) -> Tensor")
LIBRARY.impl("square_matrix", square_matrix, "CompositeImplicitAutograd")


@pytest.mark.parametrize(
    "function", [square_matrix, torch.ops.splice_tests.square_matrix], ids=["def", "op"]
)
def test_a_piece_that_inlines_user_code_has_no_archive(compiled, log, function):
    x = torch.randn(4, 4)
    module = trace_function(lambda x: function(x), [x], {})[0].copy_module()
    assert_tensors_close(compile_without_archive(module, compiled.config)(x), [x @ x])
    assert "square_matrix" in log.text


@pytest.mark.slow
def test_the_archive_of_a_single_size_loads(compiled):
    size = TokenRange(4, 4)
    module, hints, argument_names = create_piece(size)
    _, archive = inductor.compile_piece(module, size, hints, compiled.config)
    assert_computes_step(
        call_piece(load_archive(archive), argument_names, 4, "layers.9"), 4, "layers.9"
    )


def test_cache_factors_cover_each_source_of_settings(configure, monkeypatch):
    from torch._inductor import config as inductor_config

    config = configure()
    defaults = get_factors(config)

    def get_changed_factors(config=config):
        return {name for name, value in get_factors(config).items() if value != defaults[name]}

    assert get_changed_factors(configure(max_num_seqs=3)) == set()
    options = {"inductor_compile_config": {"max_fusion_size": 3}}
    assert "inductor_compile_config" in get_changed_factors(configure(options))
    assert get_changed_factors(configure({"pass_config": {"eliminate_noops": False}})) == {"passes"}
    for setting in ({"cpp.simdlen": 1}, {"joint_custom_post_pass": clone_tensors}):
        with inductor_config.patch(setting):
            assert get_changed_factors() == {"inductor_config"}
    torch.set_float32_matmul_precision("medium")
    lowered = get_changed_factors()
    torch.set_float32_matmul_precision("highest")
    assert (lowered, get_changed_factors()) == ({"matmul_precision"}, set())
    monkeypatch.setenv("TORCHINDUCTOR_DEBUG_COMPILE", "1")
    assert get_changed_factors() == {"environment"}
    monkeypatch.setenv("VLLM_ENABLE_INDUCTOR_MAX_AUTOTUNE", "0")
    assert get_changed_factors() == {"environment", "inductor_compile_config"}


def load_and_run_archive(exchange_path):
    """Run the archive in the file `exchange_path` on `CALLS`, and save the results there."""
    archive, argument_names, config = torch.load(exchange_path, weights_only=False)
    factors = get_factors(config)
    piece = load_archive(archive)
    call_results = [
        call_piece(piece, argument_names, num_tokens, layer) for num_tokens, layer in CALLS
    ]
    torch.save(
        (call_results, torch._dynamo.utils.counters["aot_autograd"]["total"], factors),
        exchange_path,
    )


if __name__ == "__main__":
    load_and_run_archive(sys.argv[1])
