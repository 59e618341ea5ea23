"""The import hook that makes every Python process import as on an Ascend machine."""

import sys
from importlib.machinery import ExtensionFileLoader, PathFinder, SourceFileLoader

installed = False


def install_import_hook():
    """Install `_AscendFinder`. The generated `sitecustomize` calls this at interpreter start."""
    global installed
    # It replaces PathFinder, because `find_spec` must return None for a hidden module, not raise.
    sys.meta_path[sys.meta_path.index(PathFinder)] = _AscendFinder
    installed = True


class _AscendFinder(PathFinder):
    """Hides Triton and vLLM's extension modules, and hooks the import of torch_npu."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target)
        if spec is None or name == "triton":
            return None
        if name.startswith("vllm.") and isinstance(spec.loader, ExtensionFileLoader):
            return None
        if name == "torch_npu":
            spec.loader = _TorchNpuLoader(name, spec.origin)
        elif name == "torch_npu._C":
            from tests.npu.fake_cann import driver

            driver.connect_hooks()
        return spec


class _TorchNpuLoader(SourceFileLoader):
    """Registers the fake kernels after torch_npu is imported."""

    def exec_module(self, module):
        super().exec_module(module)
        from tests.npu.fake_cann import aten_ops, driver, npu_ops

        driver.release_gil_for_task_queue(module.__path__[0])
        aten_ops.register_kernels()
        npu_ops.register_kernels()
