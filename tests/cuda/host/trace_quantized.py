"""Compile quantised models on vLLM's real CUDA platform without a GPU, and print what they call.

vLLM chooses each layer's kernel for the given compute capability, and loads the weights on the CPU.
They then become fake CUDA tensors, on which the generated code runs, and so does Dynamo's graph
unless the trace is cached. It needs a process of its own.

Usage: trace_quantized.py CAPABILITY SCRATCH_DIRECTORY CASES_AS_JSON

Each case is a checkpoint's directory, and the names of the kernels that vLLM must not choose.
"""

import ctypes
import json
import os
import re
import sys
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.support.fake_nvml import install_fake_nvml

capability, scratch_directory = int(sys.argv[1]), Path(sys.argv[2])
install_fake_nvml(scratch_directory, divmod(capability, 10))

import torch  # noqa: E402
from humming import ops as humming_ops  # noqa: E402
from humming.device import DeviceInfo  # noqa: E402
from humming.kernel.humming import HummingKernel  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402
from vllm import EngineArgs  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed import (  # noqa: E402
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.kernels.linear.base import LinearKernel  # noqa: E402
from vllm.model_executor.layers import rotary_embedding  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.v1.worker.gpu_worker import Worker  # noqa: E402

from tests.support.fake_gpu import GPU_PROPERTIES, FakeGpuDriver  # noqa: E402
from vllm_plugin.compiler import tracing  # noqa: E402
from vllm_plugin.compiler.self_check import SelfCheck  # noqa: E402
from vllm_plugin.devices.cuda import worker as cuda_worker  # noqa: E402

OPTIONS = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 8}
OPTIONS |= {"skip_tokenizer_init": True, "use_tqdm_on_load": False}
OPTIONS |= {"additional_config": {"splice": {"kernel_selection": "static"}}}
TOKEN_COUNTS = 40, 1
fake_mode = FakeTensorMode(allow_non_fake_inputs=True)


def create_fake(tensor):
    """Return a fake CUDA tensor with the layout of `tensor`."""
    with fake_mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")


def compute_zeros(function, *args, **kwargs):
    """Return zeros on the CPU, in the shapes that `function` returns for fake arguments."""
    args, kwargs = tree_map_only(torch.Tensor, create_fake, (args, kwargs))
    with fake_mode:
        result = function(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), result)


class RepackWithZeros(TorchDispatchMode):
    """Replace the CUDA ops that repack a weight while a model loads."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() == "deep_gemm::transform_sf_into_required_layout":  # It has no fake.
            return args[0]
        run = partial(compute_zeros, op) if op.namespace in ("_C", "_moe_C") else op
        return run(*args, **kwargs or {})


class CallRecorder(TorchDispatchMode):
    """Record each call of an op outside ATen, with a description of its arguments."""

    def __init__(self, names):
        super().__init__()
        self.calls, self._names = [], names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace not in ("aten", "prim"):
            arguments = tree_map_only(torch.Tensor, self._describe_tensor, (args, kwargs))
            self.calls.append((op._schema.name, re.sub(" at 0x\\w+", "", repr(arguments))))
        return op(*args, **kwargs or {})

    def _describe_tensor(self, tensor):
        strides = [step for dim, step in enumerate(tensor.stride()) if tensor.size(dim) > 1]
        name = self._names.get(tensor.untyped_storage()._cdata, "")
        return f"{name} {tensor.dtype} {list(tensor.shape)} {strides}"


def iter_kernels(model):
    """Yield the kernel object of each quantised linear layer."""
    for layer in model.modules():
        owners = getattr(layer, "quant_method", None), getattr(layer, "scheme", None)
        values = (x for owner in owners for x in getattr(owner, "__dict__", {}).values())
        yield from (value for value in values if isinstance(value, LinearKernel))


def move_to_fake_gpu(model):
    """Replace each tensor of `model` with a fake one, and return their names by storage."""
    names = {}
    owners = [*model.named_modules(), *(("kernel", each) for each in iter_kernels(model))]
    for prefix, owner in owners:
        state = vars(owner)
        for table in state, state.get("_parameters", {}), state.get("_buffers", {}):
            for name, x in table.items():
                if isinstance(x, torch.Tensor):
                    table[name] = create_fake(x)
                    names[table[name].untyped_storage()._cdata] = f"{prefix}.{name}"
    return names


def install_fake_humming(monkeypatch):
    """Let Humming convert a layer and be traced, without its queries of the driver."""
    gpu = SimpleNamespace(index=0, name="NVIDIA GPU", is_ppu=False, sm_version=capability)
    gpu.sm_count, (gpu.sm_major, gpu.sm_minor) = (
        GPU_PROPERTIES[capability][0],
        divmod(capability, 10),
    )
    extension = SimpleNamespace(_DeviceInfo=lambda index: gpu)
    monkeypatch.setattr("humming.device._get_device_info_extension", lambda: extension)
    # Converting a layer creates the cached instance, as on a GPU. Else `forward` would.
    monkeypatch.setattr("humming.transform.DeviceInfo", lambda device: DeviceInfo(0))
    monkeypatch.setattr(HummingKernel, "_resolve_configs", lambda *_: (None, None, {}))
    monkeypatch.setattr("humming.tune.get_heuristics_config", lambda *_, **__: [])
    monkeypatch.setattr("humming.ops.input.get_process_input_tuning_intervals", lambda *_: [None])
    # The empty libcuda lacks symbols, which `load_library` would resolve at once.
    dlopen = ctypes.CDLL(None).dlopen
    monkeypatch.setattr(torch.ops, "load_library", lambda path: dlopen(path.encode(), os.RTLD_LAZY))
    for verb in "convert", "pack", "unpack", "repack", "process_mxfp4_w4a8":
        name = f"{verb}_weight"
        monkeypatch.setattr(humming_ops, name, partial(compute_zeros, getattr(humming_ops, name)))


def load_on_cpu(worker):
    """Replace vLLM's `Worker.load_model`."""
    config = worker.vllm_config
    with set_current_vllm_config(config), RepackWithZeros():
        model = get_model(vllm_config=config)
    worker.model_runner = SimpleNamespace(get_model=lambda: model)


def create_kernel_set(worker):
    """Return the CUDA kernels, without what would run them or Inductor."""
    return replace(cuda_worker.create_kernel_set(worker.vllm_config), get_inductor_target=None)


def record_calls(worker, names):
    """Run the model at each token count. Return the calls of its code, and of Dynamo's graph."""
    compiled, calls, graphs = worker.session.models[-1], {}, {}

    def keep_graph(module, inputs, create_trace=tracing.create_trace):
        graphs["dynamo"] = module
        return create_trace(module, inputs)

    def run_graphs(*inputs, run=compiled.run):
        outputs = run(*inputs)  # The first call compiles.
        for label, graph in (graphs | {"compiled": run}).items():
            with CallRecorder(names) as recorder:
                graph(*inputs)
            calls.setdefault(label, []).append(recorder.calls)
        with unset_fake_temporarily():  # The trace cache takes only a plain tensor as a result.
            return tuple(torch.empty(output.shape) for output in outputs)

    compiled.run = run_graphs
    with (
        patch.object(tracing, "create_trace", keep_graph),
        set_forward_context(None, worker.vllm_config),
        torch.inference_mode(),
        fake_mode,
    ):
        for count in TOKEN_COUNTS:
            dtypes = torch.int32, torch.int64
            worker.get_model()(*(torch.zeros(count, dtype=x, device="cuda") for x in dtypes))
    return calls


def start_model(directory):
    """Load and compile a model. Return its kernels' names, its report, and its calls."""
    torch._dynamo.reset()
    rotary_embedding._ROPE_DICT.clear()  # Its tables are fake by now.
    config = EngineArgs(directory, **OPTIONS).create_engine_config()
    config.device_config.device = torch.device("cpu")
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{scratch_directory}/store", 0, "gloo")
        destroy_model_parallel()  # Only an MoE model's config creates the group of experts.
        ensure_model_parallel_initialized(1, 1)
        worker = cuda_worker.CudaWorker(config, 0, 0, "")
    worker.device = torch.device("cuda")
    with worker.session.hooks:
        worker.load_model()
        model = worker.get_model()
        calls = record_calls(worker, move_to_fake_gpu(model))
        model.model.cleanup()
    kernels = sorted({type(kernel).__name__ for kernel in iter_kernels(model)})
    return {"kernels": kernels, "report": worker.compile_report(), "calls": calls}


def install_fake_gpu(monkeypatch):
    """Answer each query of the GPU, and let the CUDA worker start without running a kernel."""
    FakeGpuDriver(capability).install(monkeypatch)
    gpu = SimpleNamespace(name="NVIDIA GPU", multi_processor_count=GPU_PROPERTIES[capability][0])
    gpu.major, gpu.minor = divmod(capability, 10)
    for owner, name, value in [
        (Worker, "load_model", load_on_cpu),
        (cuda_worker.CudaWorker, "create_kernel_set", create_kernel_set),
        (cuda_worker, "check_layer_kernels", lambda *_: None),
        (SelfCheck, "run_cases", lambda *_: {}),
        (current_platform, "current_device", lambda: "cpu"),
        (torch.accelerator, "current_device_index", lambda: 0),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "_exchange_device", lambda index: 0),
        (torch.cuda, "_maybe_exchange_device", lambda index: 0),
        (torch.cuda, "get_device_properties", lambda *_: gpu),
        (torch.cuda, "get_device_capability", lambda *_: (gpu.major, gpu.minor)),
        (torch.Tensor, "cuda", lambda tensor: tensor),
    ]:
        monkeypatch.setattr(owner, name, value)
    if gpu.major == 10:  # FlashInfer's attention and its W4A16 matmul query the device.
        name = "vllm.v1.attention.backends.flashinfer._get_multi_ctas_kv_counter_buffer"
        monkeypatch.setattr(name, lambda *_: None)
        name = "flashinfer.gemm.gemm_bf16_fp4_cute_dsl.get_compute_capability"
        monkeypatch.setattr(name, lambda device: (gpu.major, gpu.minor))


def main():
    """Print the result of `start_model` for each case."""
    monkeypatch = pytest.MonkeyPatch()
    install_fake_gpu(monkeypatch)
    install_fake_humming(monkeypatch)
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda f: f())
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(scratch_directory / "cache"))
    monkeypatch.setenv("VLLM_DISABLE_SHARED_EXPERTS_STREAM", "1")
    results = []
    for directory, disabled_kernels in json.loads(sys.argv[3]):
        monkeypatch.setenv("VLLM_DISABLED_KERNELS", ",".join(disabled_kernels))
        try:
            results.append(start_model(directory))
        except Exception:  # The test of this case fails, and the other cases still run.
            results.append({"error": traceback.format_exc()})
    print(json.dumps(results))


if __name__ == "__main__":
    main()
