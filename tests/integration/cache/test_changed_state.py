"""After any change of external state, a warm start gives the same result as a cold start."""

import functools
import os
import sys
from contextlib import ExitStack
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from tests.integration.cache.generated_models import CALLERS, STATE_ACCESSES, generate_model_source
from tests.support import tiny_models
from tests.support.marks import cpu_only

pytestmark = cpu_only
# Dynamo caches modules by name, so every generated model reuses this module object.
MODULE = ModuleType("generated_model")


def remove_layers(module):
    """Replace the linear layers of `module` by identities, so that only its epilogue is traced."""
    module.first = module.second = torch.nn.Identity()


def start_generated_model(config, source_path, values, cache_directory):
    """Import the model again with `values`, as a new process would, and return its report.

    Returns None for a model that Dynamo cannot trace, and which vLLM could not serve.
    """
    vars(MODULE).clear()
    vars(MODULE).update(__name__="generated_model", __file__=str(source_path), VALUES=values)
    with ExitStack() as undo_stack:
        undo_stack.enter_context(patch.dict(os.environ))
        undo_stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        undo_stack.enter_context(patch.object(sys, "argv", sys.argv))
        undo_stack.callback(torch.use_deterministic_algorithms, False)
        for name in (
            MODULE.__name__,
            "wave",
            "colorsys",
            *(f"optional{i}" for i in range(len(values))),
        ):
            undo_stack.callback(sys.modules.pop, name, None)
        sys.modules[MODULE.__name__] = MODULE
        exec(compile(source_path.read_text(), source_path, "exec"), vars(MODULE))
        torch.manual_seed(0)
        try:
            return tiny_models.compile_and_run(
                tiny_models.create_model_class(MODULE.epilogue),
                config,
                cache_directory,
                remove_layers,
            )
        except torch._dynamo.exc.Unsupported:
            return None


def write_model(config, directory, accesses):
    """Write a model with `accesses` into `directory`, and return a function that starts it."""
    (source_path := directory / "generated_model.py").write_text(generate_model_source(accesses))
    return functools.partial(start_generated_model, config, source_path)


@pytest.fixture(scope="module")
def config(model):
    """Return one `VllmConfig` for all tests of this module."""
    from vllm import EngineArgs

    options = {"skip_tokenizer_init": True, "max_num_batched_tokens": 256}
    return EngineArgs(model("qwen3"), **options).create_engine_config()


@pytest.mark.parametrize("access_name", STATE_ACCESSES)
def test_changed_state_is_a_miss_for_each_kind_of_access(config, tmp_path, access_name):
    start_model = write_model(config, tmp_path, [(access_name, "direct call")])
    if (first := start_model([2], tmp_path)) is None:
        pytest.skip("this version of Dynamo cannot trace it")
    # `tiny_models` compares each output with that of eager mode.
    changed = start_model([3], tmp_path)
    assert (changed.traces, len(changed.cache["misses"])) == (1, 1)
    assert not torch.equal(changed.output, first.output)
    assert not changed.cache["misses"][0].startswith(tiny_models.CACHE_ERROR_PREFIX)
    if STATE_ACCESSES[access_name].is_cacheable:
        assert start_model([2], tmp_path).cache["misses"] == []


@pytest.mark.parametrize("example_count", [15, pytest.param(300, marks=pytest.mark.slow)])
def test_a_warm_start_of_a_generated_model_matches_a_cold_start(
    config, tmp_path_factory, example_count
):
    access = st.tuples(st.sampled_from(list(STATE_ACCESSES)), st.sampled_from(list(CALLERS)))

    @settings(
        max_examples=example_count, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(st.lists(access, min_size=2, max_size=4, unique_by=lambda access: access[0]), st.data())
    def check_example(accesses, data):
        directory = tmp_path_factory.mktemp("generated")
        start_model = write_model(config, directory, accesses)
        values = [data.draw(st.sampled_from([2, 3])) for _ in accesses]
        assume(start_model(values, directory / "shared"))
        index = data.draw(st.integers(0, len(accesses) - 1))
        values[index] = 5 - values[index]
        assume(expected := start_model(values, directory / "empty"))
        assert torch.equal(start_model(values, directory / "shared").output, expected.output)

    check_example()
