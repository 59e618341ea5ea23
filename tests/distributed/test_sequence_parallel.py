"""The rules of sequence parallelism on traced functions, with the ops' references as kernels."""

from dataclasses import replace

import torch
from torch.nn import functional
from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce
from vllm.distributed import tensor_model_parallel_reduce_scatter as reduce_scatter
from vllm.model_executor.models.utils import sequence_parallel_chunk

from tests.distributed.forked_ranks import run_ranks
from tests.support.graphs import LARGE, assert_tensors_close, fuse_function, get_cpu_kernels
from vllm_plugin.fx.nodes import get_op_name
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel

WIDTH, WORLD_SIZE = 32, 2
RULES = "sequence_parallel", "linear_reduce_scatter", "add_rms_norm"


def run_block(x, residual, weight, norm_weight, activation=None):
    """Return the norm and the sum of `residual` and a row-parallel layer's output."""
    product = functional.linear(x, weight)
    total = all_reduce(activation(product) if activation else product)
    return torch.ops.vllm_ir.fused_add_rms_norm.default(total, residual, norm_weight, 1e-5, None)


def run_three_blocks(x, residual, *weights):
    """Return only the last norm. The second all-reduce follows no matmul, as in an MoE layer."""
    for activation in None, torch.tanh, None:
        x, residual = run_block(x, residual, *weights, activation)
    return (x,)


def return_every_residual(x, residual, *weights):
    """Return both blocks' residuals too, as a pipeline stage or EAGLE-3's target does."""
    x, first = run_block(x, residual, *weights)
    return first, *run_block(x, first, *weights)


def run_transformers_blocks(x, residual, weight, norm_weight):
    """Return the last of two norms, with a batch dimension and separate adds as in Transformers."""
    x, residual = x[None], residual[None]
    for _ in range(2):
        residual = residual + all_reduce(functional.linear(x, weight))
        rows = torch.ops.vllm_ir.rms_norm.default(residual.view(-1, WIDTH), norm_weight, 1e-5, None)
        x = rows.view(x.shape)
    return (x,)


def scatter_padded_rows(x, residual, weight, norm_weight, extra_rows=0):
    """Return a shard of a row-parallel layer's output."""
    padding = -x.shape[0] % WORLD_SIZE + extra_rows
    return (reduce_scatter(functional.pad(functional.linear(x, weight), (0, 0, 0, padding)), 0),)


def run_deepseek_block(x, residual, weight, norm_weight):
    """Return shards of the norm and the sum, as vLLM's DeepSeek model does."""
    (shard,) = scatter_padded_rows(x, residual, weight, norm_weight)
    operands = shard, sequence_parallel_chunk(residual), norm_weight
    return torch.ops.vllm_ir.fused_add_rms_norm.default(*operands, 1e-5, None)


def scatter_more_padding(*args):
    """Return other shards than those of the fused op."""
    return scatter_padded_rows(*args, extra_rows=WORLD_SIZE)


# The match count of each of `RULES`, and the number of all-gathers in the fused graph.
EXPECTED = {
    run_three_blocks: ([3, 2, 3], 3),
    return_every_residual: ([2, 2, 2], 4),
    run_transformers_blocks: ([2, 2, 2], 2),
    run_deepseek_block: ([0, 1, 1], 0),
    scatter_more_padding: ([0, 0, 0], 0),
}


def create_operands(rank, num_tokens):
    """Return the arguments of a function. Only the matmul's weight differs between ranks."""
    torch.manual_seed(num_tokens)
    x, residual = torch.randn(2, num_tokens, WIDTH).unbind()
    weight = torch.randn(WORLD_SIZE, WIDTH, WIDTH)[rank] / 6
    return [x.clone(), residual.clone(), weight.clone(), torch.rand(WIDTH)]


def count_and_check_matches(function, rank):
    """Return the entry of `EXPECTED` for `function`, after comparing its fused results."""
    ops = fused.REDUCE_SCATTER_ROWS, fused.LINEAR_REDUCE_SCATTER
    kernels = get_cpu_kernels()
    kernels = replace(kernels, kernels=kernels.kernels | {op: Kernel(op.reference) for op in ops})
    options = {"only": RULES, "compile_range": LARGE, "kernels": kernels}
    operands = create_operands(rank, 7)
    result = fuse_function(function, operands, {0: 0, 1: 0}, **options)
    for num_tokens in 1, 2, 7, 10:
        new_operands = dict(zip(map(id, operands), create_operands(rank, num_tokens), strict=True))
        inputs = [new_operands.get(id(value), num_tokens) for value in result.inputs]
        assert_tensors_close(result.module(*inputs), function(*new_operands.values()))
    names = [get_op_name(node) for node in result.module.graph.nodes]
    return [result.matches.get(rule, 0) for rule in RULES], names.count("vllm::all_gather")


def test_the_rules_shard_each_norm_and_keep_the_results(tmp_path):
    def run_rank(rank):
        return [count_and_check_matches(function, rank) for function in EXPECTED]

    assert run_ranks(run_rank, tmp_path, WORLD_SIZE) == [repr(list(EXPECTED.values()))] * WORLD_SIZE
