"""Check collectives on two forked NPU ranks, without an engine. The argument is a store's path."""

import os
import sys
from dataclasses import replace

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group, parallel_state

from vllm_plugin.compiler.self_check import check_every_kernel
from vllm_plugin.devices.npu import sequence_parallel
from vllm_plugin.ops.fused import LINEAR_REDUCE_SCATTER, REDUCE_SCATTER_ROWS
from vllm_plugin.ops.kernel_set import Kernel, KernelSet


def check_send_and_receive(rank):
    """Assert that tensors arrive in the order in which they were sent."""
    group, tensors = get_tp_group(), [torch.arange(n, device="npu") for n in (3, 5)]
    for tensor in tensors:
        if rank == 0:
            group.send(tensor)
        else:
            assert group.recv(tensor.shape, tensor.dtype).tolist() == tensor.tolist()


def check_reduce_scatters():
    """Assert that the start-up check accepts the kernels, and rejects one with swapped shards."""
    table = {
        REDUCE_SCATTER_ROWS: Kernel(sequence_parallel.reduce_scatter_rows),
        LINEAR_REDUCE_SCATTER: Kernel(sequence_parallel.linear_reduce_scatter),
    }
    kernels, device = KernelSet("npu", table, frozenset()), torch.device("npu")
    for dtype in torch.float16, torch.bfloat16:
        assert check_every_kernel(kernels, dtype, device) == {op.name: None for op in table}

    def swap_shards(x, *args):
        return sequence_parallel.linear_reduce_scatter(torch.cat(x.chunk(2)[::-1]), *args)

    kernels = replace(kernels, kernels={LINEAR_REDUCE_SCATTER: Kernel(swap_shards)})
    (failure,) = check_every_kernel(kernels, torch.float16, device).values()
    assert "max_abs_error" in failure


if __name__ == "__main__":
    config = VllmConfig()
    child = os.fork()
    rank = int(child == 0)
    torch.npu.set_device(rank)
    with set_current_vllm_config(config):
        parallel_state.init_distributed_environment(2, rank, f"file://{sys.argv[1]}", rank, "hccl")
        parallel_state.initialize_model_parallel(2)
    check_send_and_receive(rank)
    check_reduce_scatters()
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
