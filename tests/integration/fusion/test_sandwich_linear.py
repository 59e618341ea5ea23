"""Kernel selection around the rule `sandwich_linear`, which replaces another competing call."""

import json
from dataclasses import replace

import torch
from torch.nn.functional import linear

from tests.support.graphs import get_cpu_kernels, trace_function
from tests.support.marks import cpu_only
from vllm_plugin.compiler.cache.encoding import decode_value
from vllm_plugin.compiler.range_planning import _run_probe
from vllm_plugin.fusion.pass_manager import FusionPassManager
from vllm_plugin.fusion.rewrite import Target
from vllm_plugin.fusion.rules import RULES
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Competitor, Kernel

pytestmark = cpu_only
rms_norm = torch.ops.vllm_ir.rms_norm.default


def test_the_matmul_that_it_replaces_at_one_token_is_timed_too():
    def run_block(x, residual, norm_weight, weight):
        residual_sum = rms_norm(x, norm_weight, 0.1, None) + residual
        return linear(rms_norm(residual_sum, norm_weight, 0.1, None), weight)

    arguments = [torch.randn(shape) for shape in ((5, 8), (5, 8), (8,), (4, 8))]
    trace, _ = trace_function(run_block, arguments, {0: 0, 1: 0})
    table = {fused.ADD_NORM: Kernel(fused.ADD_NORM.reference)}
    for op, endpoints in (fused.LINEAR, (1, 16)), (fused.SANDWICH_LINEAR, (1,)):
        competitor = Competitor("other", 1, runs_fused_ops=op is fused.SANDWICH_LINEAR)
        table[op] = Kernel(op.reference, endpoints, competitor=competitor)
    passes = FusionPassManager(Target(replace(get_cpu_kernels(), kernels=table), {}), {}, RULES)
    calls, *_ = decode_value(json.loads(_run_probe(passes, trace)[2]))
    assert [name for name, _ in calls] == ["sandwich_linear", "linear"]
