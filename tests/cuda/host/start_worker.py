"""Make the CUDA worker compile vLLM's own sampler, and print the builds and launches as JSON.

It needs a process of its own, with an empty CUDA_VISIBLE_DEVICES: only then does vLLM use Triton
without a GPU.
"""

import json
import sys
from contextlib import nullcontext

import pytest
import torch
from vllm import EngineArgs
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.v1.sample.ops import topk_topp_triton as sampler

from tests.support.fake_gpu import FakeGpuDriver
from vllm_plugin.devices.cuda import jit_warmup
from vllm_plugin.devices.cuda.kernels import pointwise
from vllm_plugin.devices.cuda.worker import CudaWorker
from vllm_plugin.worker.worker import SpliceWorker

NUM_SMS = 132


class WorkerWithoutModel(SpliceWorker):
    """A worker that loads no model, and records whether compilation started before loading."""

    def load_model(self):
        """Record whether the sampler's kernels are already compiling."""
        self.compilation_started_first = bool(sampler._filter_kernel.pre_run_hooks)

    def get_model(self):
        """Return an empty module."""
        return torch.nn.Module()


class Worker(CudaWorker, WorkerWithoutModel):
    """The CUDA worker, with `WorkerWithoutModel` in place of its base class."""


def create_worker(**options):
    """Return a worker for the engine arguments `options`, after its `load_model`."""
    options["additional_config"] = {"splice": {"fused_sampler": False}}
    config = EngineArgs(
        sys.argv[1], dtype="float32", skip_tokenizer_init=True, **options
    ).create_engine_config()
    worker = Worker(config, 0, 0, "")
    worker.model_runner = None
    worker.load_model()
    return worker


def launch_filter_kernels(vocab_size):
    """Launch the top-k and top-p kernels with the arguments of a sampling step."""
    logits, k, p = torch.zeros(5, vocab_size), torch.zeros(5, dtype=torch.int32), torch.zeros(5)
    workspace = sampler.buffers(logits.device, 5, vocab_size)
    levels, filters = sampler.kernel_args(logits, k, p, True, False, workspace, NUM_SMS)
    sampler._levels_kernel[(1,)](**levels, **sampler.LEVELS_OPTS)
    sampler._filter_kernel[(1,)](**filters, **sampler.FILTER_OPTS)


gpu = FakeGpuDriver().install(pytest.MonkeyPatch())
# vLLM's two device queries that bypass Triton's driver.
sampler._supported_device = lambda: True
sampler.num_sms = lambda device: NUM_SMS

cases = {"runner": "pooling"}, {"kernel_config": {"enable_jit_warmup": False}}
results = {
    "started_unnecessarily": [create_worker(**case).compilation_started_first for case in cases]
}
worker = create_worker()
results |= {
    "started_first": worker.compilation_started_first,
    "compiled_while_loading": list(gpu.builds),
}
with worker.create_kernel_set().compile_only():
    pointwise.act_mul(torch.zeros(1, 64))
vocab_size = worker.model_config.get_vocab_size()
launch_filter_kernels(vocab_size)
registry = JitWarmupRegistry(worker.vllm_config)
with registry.activate():
    sampler.register_warmups()
registry.warmup()
for context in (worker.create_kernel_set().compile_only(), nullcontext()):
    with context:
        jit_warmup.launch_logprobs_variants(torch.zeros(1, vocab_size), worker.model_config)
results |= {"builds": gpu.builds, "launches": gpu.launches, **worker.report.as_dict()["seconds"]}
print(json.dumps(results))
