"""Use the sampler and the full steps of an engine on a fake GPU, and record what they launch."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import SamplingParams
from vllm.config import CUDAGraphMode
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.patches.triton_launch import zero_new_tensors

FILTERS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1}
MIN_TOKENS = {"min_tokens": 2, "stop_token_ids": [3]}
REQUESTS = [
    {"temperature": 0},
    {"seed": 1},
    FILTERS,
    FILTERS | {"logprobs": 20, "repetition_penalty": 1.1, "logit_bias": {5: 1}} | MIN_TOKENS,
    FILTERS | {"logprobs": 2, "_bad_words_token_ids": [[4, 5]], "allowed_token_ids": [4, 5, 6]},
    FILTERS | {"structured_outputs": StructuredOutputsParams(regex="a")} | MIN_TOKENS,
]


class OpRecorder(TorchDispatchMode):
    """Appends to `launches` the name of each of torch's own ops that launches a kernel."""

    def __init__(self, launches):
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "aten" and not (op.is_view or "empty" in op.__name__):
            self._launches.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def enable_top_k_top_p_kernels(monkeypatch):
    """Make vLLM register and launch its top-k and top-p kernels, as it does only on a GPU."""
    initialize = GPUModelRunner._init_runtime_state

    def initialize_and_register(runner, **options):
        initialize(runner, **options)
        with runner.jit_warmup_registry.activate():
            topk_topp_triton.register_warmups()

    monkeypatch.setattr(GPUModelRunner, "_init_runtime_state", initialize_and_register)
    monkeypatch.setattr(topk_topp_triton, "_supported_device", lambda: True)
    monkeypatch.setattr(topk_topp_triton, "num_sms", lambda device: 132)


def sample_every_kind_of_request(runner):
    """Run the sampler for each of `REQUESTS`, at several batch sizes."""
    for options in REQUESTS:
        for count in (1, 3, runner.max_num_reqs):
            for req_index in range(count):
                runner.sampler.add_request(req_index, SamplingParams(**options))
            with zero_new_tensors():
                runner.sampler.apply_staged_writes()
                logits = torch.zeros(count, runner.vocab_size, dtype=runner.dtype)
                runner.sampler(logits, InputBatch.make_dummy(count, count, runner.input_buffers))


def list_step_launches(runner, gpu, num_requests):
    """Return the launches, in order, that the full-step graph for `num_requests` captures."""
    manager = runner.cudagraph_manager
    graph = manager.find_full_step(num_requests, runner.get_sampler_variants()[-1])
    run_step = manager.prepare_full_step(graph, None)
    gpu.launches.clear()
    with OpRecorder(gpu.launches):
        run_step(CUDAGraphMode.FULL)
    return list(gpu.launches)


@torch.inference_mode()
def inspect_sampling(runner, gpu):
    """Return the builds that sampling causes now, and the launches of a step of one request."""
    num_builds = len(gpu.builds)
    sample_every_kind_of_request(runner)
    launches = list_step_launches(runner, gpu, 1)
    return {"late_builds": gpu.builds[num_builds:], "step_launches": launches}
