"""Triton's binaries are saved to, and restored from, the compile cache's store."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import triton
from triton.runtime.build import compile_module_from_src
from triton.runtime.cache import FileCacheManager

from tests.support.fake_gpu import fill
from vllm_plugin.compiler.cache.scratch import get_scratch_directory
from vllm_plugin.compiler.cache.store import Store
from vllm_plugin.devices.cuda import triton_cache

LAUNCHER_SOURCE = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", "It loaded."};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }
"""


@pytest.fixture
def restart_triton(gpu):
    """Yield a function that resets Triton as in a new process, with a store in a directory."""

    def reset_triton(cache_directory):
        undo_stack.close()
        shutil.rmtree(get_scratch_directory() / triton_cache.WORKING_DIRECTORY, ignore_errors=True)
        gpu.builds.clear()
        gpu.device = object()
        undo_stack.enter_context(triton_cache.redirect_to_store(Store(cache_directory)))

    with ExitStack() as undo_stack:
        yield reset_triton


def launch_kernel():
    """Launch a new `JITFunction`, which has no in-memory cache, and return its binary."""
    return triton.jit(fill)[(1,)](torch.zeros(4), 4)


def list_stored_files(directory):
    """Return the paths of the Triton files in the store under `directory`, by file name."""
    return {path.name: path for path in directory.glob("splice/triton/*/*")}


def test_a_moved_cache_hits_on_another_device(gpu, restart_triton, tmp_path):
    restart_triton(tmp_path / "first")
    compiled = launch_kernel()
    assert len(gpu.builds) == 1
    restart_triton((tmp_path / "first").rename(tmp_path / "second"))
    restored = launch_kernel()
    assert not gpu.builds
    assert gpu.launches == ["fill", "fill"]
    assert (restored.kernel, restored.metadata.shared) == (
        compiled.kernel,
        compiled.metadata.shared,
    )


def test_inductor_finds_a_restored_binary_by_its_path(restart_triton, tmp_path):
    from torch._inductor.runtime.runtime_utils import triton_cache_dir, triton_hash_to_path_key

    for _ in range(2):
        restart_triton(tmp_path)
        kernel = launch_kernel()
        path = Path(triton_cache_dir(0), triton_hash_to_path_key(kernel.hash), "fill.cubin")
        assert path.read_bytes() == kernel.kernel


def test_only_line_info_contains_a_path(restart_triton, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    restart_triton(tmp_path)
    launch_kernel()
    assert list_stored_files(tmp_path).keys() == {"fill.cubin", "fill.json"}
    for path in list_stored_files(tmp_path).values():
        for directory in (
            Path(__file__).parent,
            Path(triton.__file__).parent,
            get_scratch_directory(),
        ):
            assert bytes(directory) not in path.read_bytes()


@pytest.mark.parametrize("file_name", ["fill.cubin", "fill.json"])
@pytest.mark.parametrize("corrupt", [Path.unlink, lambda path: os.truncate(path, 200)])
def test_a_corrupt_or_missing_file_is_recompiled_once(
    gpu, restart_triton, tmp_path, file_name, corrupt
):
    restart_triton(tmp_path)
    binary = launch_kernel().kernel
    corrupt(list_stored_files(tmp_path)[file_name])
    for expected_count in (1, 0):
        restart_triton(tmp_path)
        assert launch_kernel().kernel == binary
        assert len(gpu.builds) == expected_count


def test_an_unwritable_store_does_not_fail_a_compilation(gpu, restart_triton, tmp_path):
    (tmp_path / "file").touch()
    restart_triton(tmp_path / "file")
    launch_kernel()
    launch_kernel()
    assert (len(gpu.builds), len(gpu.launches)) == (1, 2)


def test_a_launcher_is_restored_without_a_c_compiler(restart_triton, tmp_path, monkeypatch):
    restart_triton(tmp_path)
    compile_module_from_src(LAUNCHER_SOURCE, "launcher")
    restart_triton(tmp_path)
    monkeypatch.setattr(
        triton.knobs.build, "impl", lambda *arguments: pytest.fail("The C compiler ran.")
    )
    assert compile_module_from_src(LAUNCHER_SOURCE, "launcher").__doc__ == "It loaded."


def test_a_dump_is_not_stored(restart_triton, tmp_path):
    restart_triton(tmp_path)
    triton.runtime.cache.get_dump_manager("ab").put(b"binary", "fill.cubin")
    assert not list_stored_files(tmp_path)


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TRITON_CACHE_MANAGER"])
def test_a_user_configured_cache_is_not_replaced(restart_triton, tmp_path, monkeypatch, variable):
    manager = f"{FileCacheManager.__module__}:{FileCacheManager.__name__}"
    monkeypatch.setenv(variable, str(tmp_path / "own") if variable.endswith("DIR") else manager)
    restart_triton(tmp_path)
    launch_kernel()
    assert not list_stored_files(tmp_path)
    assert any(tmp_path.rglob("fill.cubin"))


def test_without_a_store_triton_keeps_its_own_cache(restart_triton, tmp_path):
    restart_triton(tmp_path)
    restart_triton(None)
    launch_kernel()
    assert any((tmp_path / "home").rglob("fill.cubin"))


@pytest.mark.parametrize("setter", ["inductor", "vllm"])
def test_a_directory_set_by_an_earlier_compilation_is_replaced(
    restart_triton, tmp_path, monkeypatch, setter
):
    from torch._inductor.runtime.runtime_utils import triton_cache_dir
    from vllm.compilation.compiler_interface import initialize_inductor_cache

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    if setter == "inductor":
        os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(0)
    else:
        initialize_inductor_cache(str(tmp_path / "vllm"))
    restart_triton(tmp_path)
    launch_kernel()
    assert list_stored_files(tmp_path)


def test_leaving_the_block_restores_tritons_settings(gpu, tmp_path):
    with triton_cache.redirect_to_store(Store(tmp_path)):
        assert issubclass(triton.knobs.cache.manager_class, triton_cache.StoreCacheManager)
    assert triton.knobs.cache.manager_class is None
    assert "TRITON_CACHE_DIR" not in os.environ
