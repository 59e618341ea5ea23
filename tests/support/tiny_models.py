"""Small modules that vLLM compiles as it would a model, started without an engine."""

from types import SimpleNamespace

import torch
from torch import nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import set_current_vllm_config

from tests.support.graphs import get_cpu_kernels
from vllm_plugin.compiler.cache.store import Store
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.tracing import register_compiled_modules
from vllm_plugin.devices.cpu.graphs import CpuGraphs
from vllm_plugin.report import Report

WIDTH = 16
OFFSET = 1.0
# How a miss reason starts if the cache itself failed.
CACHE_ERROR_PREFIX = "the cache raised"


def activation(x):
    """Apply the activation of `Layer`. Tests replace this global."""
    return x.relu()


class State:
    """Mutable Python state that a `forward` can read or write."""

    def __init__(self):
        self.flag, self.last, self.seen = False, None, []


class Layer(nn.Linear):
    """A linear layer that also reads an attribute, a global and a missing attribute."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.scale = 2.0

    def forward(self, x):
        x = -x if hasattr(self, "negates") else x
        return activation(super().forward(x)) * self.scale + OFFSET


def create_model_class(epilogue=lambda module, x: x):
    """Return a new compiled model class, whose `forward` ends with `epilogue(module, x)`."""

    @support_torch_compile(dynamic_arg_dims={"x": 0})
    class TinyModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Layer(), Layer()
            self.state = State()

        def forward(self, x, shift=None):
            x = self.second(self.first(x))
            return epilogue(self, x if shift is None else x + shift)

    return TinyModel


def create_session(config, cache_directory, kernels=None, device_name="a device"):
    """Return a session that compiles for the CPU. A `cache_directory` of None disables caching."""
    report, store = Report("cpu", "splice"), Store(cache_directory)
    session = CompileSession(config, report, lambda: kernels or get_cpu_kernels(), store)
    session.enable_compiler(CpuGraphs(), device_name)
    return session


def compile_and_run(
    model_class,
    config,
    cache_directory,
    modify=lambda module: None,
    device_name="a device",
    **arguments,
):
    """Compile a `model_class` as a worker would, and compare it with eager mode.

    `modify` receives the module before its first call. `arguments` go to every call.

    Returns:
        A namespace with the module, its last output and the keys of the compile report.
    """
    torch._dynamo.reset()
    session = create_session(config, cache_directory, device_name=device_name)
    with set_current_vllm_config(config), register_compiled_modules(session):
        module = model_class().requires_grad_(False)
    modify(module)
    try:
        for num_tokens in (WIDTH, 1, 5, 100):
            x = torch.randn(num_tokens, WIDTH)
            output = module(x, **arguments)
            torch.testing.assert_close(output, module.forward(x, **arguments))
    finally:
        module.cleanup()
    return SimpleNamespace(module=module, output=output, **session.report.as_dict())
