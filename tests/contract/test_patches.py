"""Each patch is documented, its target is unchanged, and a scoped one is undone with its scope."""

import ast
import importlib
import sys
from contextvars import ContextVar

import pytest
from vllm.config import CompilationConfig

from tests.contract import global_state, sources
from tests.contract.patch_assumptions import ASSUMPTIONS, Absent
from vllm_plugin.devices.cpu.graphs import CpuGraphs
from vllm_plugin.devices.cuda.fp8 import CutlassFp8LinearKernel
from vllm_plugin.patches import (
    after_import,
    compile_caches,
    dynamo_backend,
    fp8_kernel_table,
    non_cuda_devices,
    triton_launch,
    unguarded_reads,
)

PATCH_MODULES = [
    module.removeprefix(f"{sources.PATCHES}.")
    for module in sources.list_modules(sources.PATCHES)
    if module != sources.PATCHES
]


def test_every_patch_module_lists_its_assumptions():
    assert sorted(name for name, targets in ASSUMPTIONS.items() if targets) == PATCH_MODULES


@pytest.mark.parametrize("module", PATCH_MODULES)
def test_a_patch_says_why_it_exists_and_when_to_delete_it(module):
    tree = sources.parse_module(f"{sources.PATCHES}.{module}")
    scopes = [tree, *(node for node in tree.body if isinstance(node, ast.FunctionDef))]
    docstrings = "\n".join(filter(None, map(ast.get_docstring, scopes)))
    assert docstrings.count("\nWhy:") == docstrings.count("\nDelete when:") > 0


@pytest.mark.parametrize(
    ("target", "fragment"),
    [
        pytest.param(target, fragment, id=f"{module}-{target.rpartition('.')[2]}")
        for module, targets in ASSUMPTIONS.items()
        for target, fragments in targets.items()
        for fragment in fragments
    ],
)
def test_the_source_that_a_patch_relies_on_is_unchanged(target, fragment):
    assert sources.contains_fragment(target, fragment) != isinstance(fragment, Absent)


def test_scoped_patches_are_undone_after_an_error(tmp_path):
    """All are in one test, because a snapshot takes about a second."""

    def raise_inside_patches():
        with (
            pytest.raises(ZeroDivisionError),
            compile_caches.disable_caches(CompilationConfig(), tmp_path),
            dynamo_backend.use_backend(print),
            fp8_kernel_table.replace_fp8_kernels(CutlassFp8LinearKernel),
            compile_caches.isolate_inductor(tmp_path, print),
            compile_caches.configure_cpp_builds(),
            non_cuda_devices.redirect_graph_capture(CpuGraphs()),
            compile_caches.replace_triton_cache(object, tmp_path),
            triton_launch.skip_launches(ContextVar("is_active")),
            unguarded_reads.observe_trace(),
        ):
            raise ZeroDivisionError

    raise_inside_patches()  # Imports the targets. The first snapshot would otherwise lack them.
    before = global_state.take_snapshot()
    raise_inside_patches()
    changes = global_state.list_changes(before, global_state.take_snapshot())
    # Inductor replaces its in-memory caches whenever its directory changes.
    assert [name for name in changes if not name.endswith("._cache")] == []


def test_the_import_hook_runs_after_its_module_and_uninstalls_itself(tmp_path, monkeypatch):
    (tmp_path / "patch_target.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    finders, values = list(sys.meta_path), []
    after_import.register_patch(
        "patch_target", lambda: values.append(sys.modules["patch_target"].value)
    )
    assert values == []
    importlib.import_module("patch_target")
    del sys.modules["patch_target"]
    assert (values, sys.meta_path) == ([1], finders)
