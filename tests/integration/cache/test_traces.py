"""Hits and misses of the trace cache, through Dynamo and vLLM's `support_torch_compile`."""

import functools
import importlib
import itertools
import multiprocessing
import os
import random
import re
from pathlib import Path

import pytest
import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import LocalSource
from vllm.utils.torch_utils import LayerName

import vllm_plugin.patches
from tests.support import tiny_models
from tests.support.marks import cpu_only, ignore_fork_warning
from tests.support.tiny_models import CACHE_ERROR_PREFIX, WIDTH, Layer, create_model_class
from vllm_plugin.compiler.cache import keys
from vllm_plugin.compiler.cache.inventory import Inventory

pytestmark = cpu_only


@pytest.fixture
def start_model(configure, tmp_path):
    """Return `compile_and_run` with one config and one cache directory."""
    return functools.partial(
        tiny_models.compile_and_run, config=configure(), cache_directory=tmp_path / "cache"
    )


def test_different_weights_need_no_trace_and_no_compilation(start_model):
    cold, warm = start_model(create_model_class()), start_model(create_model_class())
    assert not torch.equal(cold.module.first.weight, warm.module.first.weight)
    assert (cold.traces, warm.traces, warm.compiles) == (1, 0, 0)
    # The first call has a token count equal to the model's width.
    assert warm.dynamic_inputs == cold.dynamic_inputs == {"x": [0]}
    assert warm.ranges == cold.ranges


def test_the_stored_field_names_are_backward_compatible(start_model, tmp_path):
    """`vllm-splice cache` reads the entries of every version with the same field names."""
    start_model(create_model_class())
    inventory = Inventory(tmp_path / "cache/splice")
    (entry,) = inventory.entries
    (index,) = entry.indexes
    assert (inventory.find_errors(), entry.files) == ([], set(inventory.files))
    assert entry.trace.keys() >= {"model", "key", "folder", "call", "reads"}
    assert entry.trace["reads"].keys() >= {"answers", "surroundings"}
    assert index["key"].keys() >= {"vllm-splice", "chip"}
    for stored in index["ranges"].values():
        assert stored.keys() >= {"matches", "model", "pieces", "compiled"}


def test_a_weight_that_is_replaced_after_a_warm_start_is_used(start_model):
    start_model(create_model_class())
    module = start_model(create_model_class()).module
    module.first.weight = torch.nn.Parameter(torch.randn(WIDTH, WIDTH), requires_grad=False)
    x = torch.randn(3, WIDTH)
    torch.testing.assert_close(module(x), module.forward(x))


def halve_input(layer, x):
    """Replace `Layer.forward`."""
    return x / 2


# Changes to neither a setting nor a source file, by the expression that the miss must name.
CHANGES = {
    "first.scale": lambda module, patch: setattr(module.first, "scale", 3.0),
    "'negates'": lambda module, patch: setattr(module.first, "negates", True),
    "first.bias": lambda module, patch: setattr(module.first, "bias", None),
    "second": lambda module, patch: setattr(module, "second", torch.nn.Tanh()),
    "second.weight": lambda module, patch: setattr(module.second, "weight", module.first.weight),
    "first.weight": lambda module, patch: module.first.weight.t_(),
    "_forward_hooks": lambda module, patch: module.first.register_forward_hook(
        lambda layer, args, result: -result
    ),
    "'forward' in": lambda module, patch: setattr(module.first, "forward", torch.tanh),
    "type(self.": lambda module, patch: patch.setattr(Layer, "forward", halve_input),
    "activation": lambda module, patch: patch.setattr(
        tiny_models, "activation", lambda x: x.tanh()
    ),
    "OFFSET": lambda module, patch: patch.setattr(tiny_models, "OFFSET", -1.0),
}


@pytest.mark.parametrize("expression", CHANGES)
def test_a_change_to_any_value_that_dynamo_read_is_a_named_miss(
    start_model, monkeypatch, expression
):
    start_model(create_model_class())
    changed = start_model(
        create_model_class(), modify=lambda module: CHANGES[expression](module, monkeypatch)
    )
    assert changed.traces == 1
    assert expression in changed.cache["misses"][0]
    monkeypatch.undo()
    assert start_model(create_model_class()).traces == 0


def test_another_kind_of_argument_is_a_miss(start_model):
    start_model(create_model_class())
    assert start_model(create_model_class(), shift=torch.ones(WIDTH)).cache["misses"] == [
        "shift (None to torch.float32[16]) changed"
    ]


def test_traced_source_files_and_their_vllm_variables_are_guarded(
    start_model, tmp_path, monkeypatch
):
    source = tmp_path / "edited_model.py"
    source.write_text("def epilogue(module, x):\n    return -x  # VLLM_NAMED\n")
    monkeypatch.syspath_prepend(tmp_path)
    epilogue = importlib.import_module("edited_model").epilogue
    start_model(create_model_class(epilogue))
    monkeypatch.setenv("VLLM_ENGINE_READY_TIMEOUT_S", "7")
    assert start_model(create_model_class(epilogue)).traces == 0
    monkeypatch.setenv("VLLM_NAMED", "1")
    assert start_model(create_model_class(epilogue)).cache["misses"] == [
        "VLLM_NAMED (unset to 1) changed"
    ]
    source.write_text(source.read_text() + "\n")
    edited = start_model(create_model_class(epilogue))
    assert (edited.cache["misses"], edited.compiles) == (["the source of edited_model changed"], 0)


def test_a_patch_is_part_of_the_plugins_version(monkeypatch):
    before, read_bytes = keys.hash_plugin_source(), Path.read_bytes
    edited = Path(vllm_plugin.patches.dynamo_backend.__file__)
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"#" * (path == edited))
    assert keys.hash_plugin_source() != before


def test_a_miss_gives_the_old_and_the_new_value(start_model):
    start_model(create_model_class())
    changed = start_model(
        create_model_class(), modify=lambda module: setattr(module.first, "scale", 3.0)
    )
    assert changed.cache["misses"] == ["self.first.scale (2.0 to 3.0) changed"]


@pytest.mark.parametrize(
    ("name", "old", "new", "is_shown"),
    [
        ("MLP_SCALE", "1", "0.25", True),
        ("VLLM_MODE", "fast", "exact_fp8", True),
        ("MLP_MODE", "hunter2", "swordfish", False),
        ("DB_PASSWORD", "48151", "62342", False),
        ("VLLM_API_KEY", "hunter2", "swordfish", False),
        ("VLLM_MODE", "s3://user:hunter2@host", "hf_" + "aBcDe" * 7, False),
    ],
)
def test_an_environment_variables_value_is_shown_unless_it_may_be_secret(
    start_model, monkeypatch, tmp_path, log, name, old, new, is_shown
):
    def epilogue(module, x):
        return x * len(os.getenv(name))

    for value in old, new:
        monkeypatch.setenv(name, value)
        (reason,) = start_model(create_model_class(epilogue)).cache["misses"]
    assert reason.endswith(f" ({old} to {new}) changed") == is_shown
    assert name in reason
    if not is_shown:
        stored = "".join(path.read_text() for path in tmp_path.glob("cache/**/*.*"))
        for value in old, new:
            assert not re.search(rf"\b{re.escape(value)}\b", stored + reason)


def test_torch_global_state_is_in_the_key(start_model):
    start_model(create_model_class())
    with torch.inference_mode():
        assert (
            "inference mode (False to True)" in start_model(create_model_class()).cache["misses"][0]
        )


@pytest.mark.parametrize("package", ["vllm-splice", "vllm", "transformers", "torch"])
def test_another_package_version_is_a_named_miss(start_model, monkeypatch, package):
    cold = start_model(create_model_class())
    monkeypatch.setitem(keys.get_versions(), package, "99")
    upgraded = start_model(create_model_class())
    assert (upgraded.traces, upgraded.compiles) == (1, cold.compiles)
    assert upgraded.cache["misses"][0].startswith(f"{package} (")


def test_another_device_compiles_from_the_stored_graph(start_model, log):
    cold, moved = (
        start_model(create_model_class()),
        start_model(create_model_class(), device_name="another\ndevice"),
    )
    assert (moved.traces, moved.compiles) == (0, cold.compiles)
    assert "chip (a device to another\ndevice)" in log.text


def test_an_overridden_call_method_runs_once(start_model):
    calls = []

    class CountingModel(create_model_class()):
        def __call__(self, x):
            calls.append(len(x))
            return super().__call__(x)

    assert [start_model(CountingModel).traces for _ in "ab"] == [1, 0]
    assert calls.count(WIDTH) == 2


@torch.library.custom_op("splice_tests::scale_by_name_length", mutates_args=())
def scale_by_name_length(x: torch.Tensor, layer: LayerName) -> torch.Tensor:
    """Multiply `x` by the length of the name `layer`, which Dynamo passes without a guard."""
    return x * len(layer.value)


scale_by_name_length.register_fake(lambda x, layer: torch.empty_like(x))


def test_a_layer_name_is_guarded_although_dynamo_does_not_guard_it(start_model):
    def start_with_name(name):
        model_class = create_model_class(
            lambda module, x: scale_by_name_length(x, LayerName(module.state.name))
        )
        return start_model(model_class, modify=lambda module: setattr(module.state, "name", name))

    misses = [start_with_name(name).cache["misses"] for name in ("a", "a", "bc")]
    assert misses[1:] == [[], ["self.state.name (a to bc) changed"]]


def test_nested_results_are_rebuilt(start_model):
    def epilogue(module, x):
        return -x, [None, x]

    assert [start_model(create_model_class(epilogue)).traces for _ in "ab"] == [1, 0]


def test_a_constant_that_forward_stores_is_stored_on_a_warm_start_too(start_model):
    def epilogue(module, x):
        module.state.flag = True
        return x

    start_model(create_model_class(epilogue))
    warm = start_model(create_model_class(epilogue))
    warm.module.state.flag = False
    warm.module(torch.randn(2, WIDTH))
    assert (warm.traces, warm.module.state.flag) == (0, True)


def store_attribute(module, x):
    """Assign a tensor to Python state."""
    module.state.last = x
    return x


def append_to_list(module, x):
    """Append a constant to a list in Python state."""
    module.state.seen.append(1)
    return x


def create_unimportable_function(factor):
    """Return a lambda that Dynamo puts in the graph, and that has no import name."""
    return torch.compiler.allow_in_graph(lambda x: x * factor)


double_in_graph = create_unimportable_function(2)
counter = itertools.count()


@torch.compiler.assume_constant_result
def count_calls():
    """Return a different value at each call, although Dynamo treats it as a constant."""
    return next(counter)


# Epilogues whose trace cannot be stored, by the value that the miss reason must name.
UNSERIALIZABLE = {
    "RandomValueSource": lambda module, x: x * random.randint(1, 1),
    "count_calls": lambda module, x: x if count_calls() < 0 else -x,
    "mutates L['self'].state": store_attribute,
    "mutates L['self'].state.seen": append_to_list,
    "returns a dict": lambda module, x: {"x": x},
    "graph output": lambda module, x: (x, module.first.bias),
    "<lambda>": lambda module, x: double_in_graph(x),
    "the constant": lambda module, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
}


@pytest.mark.parametrize("reason", UNSERIALIZABLE)
def test_an_unserializable_trace_is_retraced_with_a_reason(start_model, log, reason):
    start_model(create_model_class(UNSERIALIZABLE[reason]))
    warm = start_model(create_model_class(UNSERIALIZABLE[reason]))
    assert (warm.traces, warm.compiles) == (1, 0)
    assert reason in warm.cache["misses"][0].replace("._modules", "")
    assert warm.cache["misses"][0] in log.text


def test_a_guard_of_an_unknown_kind_is_not_stored(start_model):
    def install_unknown_guard(context):
        install_guard(LocalSource("x").make_guard(GuardBuilder.DISPATCH_KEY_SET_MATCH))

    def epilogue(module, x):
        comptime(install_unknown_guard)
        return x

    start_model(create_model_class(epilogue))
    (reason,) = start_model(create_model_class(epilogue)).cache["misses"]
    assert "DISPATCH_KEY_SET_MATCH" in reason and "L['x']" in reason


def test_an_error_in_the_key_does_not_fail_start_up(start_model, configure):
    config = configure()
    config.model_config.override_generation_config = {"hook": print}
    reason = start_model(create_model_class(), config=config).cache["misses"][0]
    assert reason.startswith(CACHE_ERROR_PREFIX) and "TypeError" in reason


@ignore_fork_warning
def test_four_processes_fill_one_cache_concurrently_and_a_fifth_compiles_nothing(start_model):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=start_model, args=(create_model_class(),)) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    fifth = start_model(create_model_class())
    assert (fifth.traces, fifth.compiles) == (0, 0)
