"""Two compiled models in one session, such as a target model and its draft model."""

from dataclasses import replace

import torch
from torch import nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import set_current_vllm_config

from tests.support.graphs import get_cpu_kernels
from tests.support.marks import cpu_only
from tests.support.tiny_models import create_session
from vllm_plugin.compiler.tracing import register_compiled_modules
from vllm_plugin.devices.cpu import kernels
from vllm_plugin.ops import fused
from vllm_plugin.ops.kernel_set import Kernel

pytestmark = cpu_only


@support_torch_compile(dynamic_arg_dims={"x": 0})
class GatedModel(nn.Module):
    """A gated activation of `width` outputs, optionally after a projection."""

    def __init__(self, width, has_projection):
        super().__init__()
        self.width = width
        self.up = nn.Linear(2 * width, 2 * width) if has_projection else nn.Identity()

    def forward(self, x):
        gate, up = self.up(x).chunk(2, dim=-1)
        return nn.functional.silu(gate) * up


def run_models(config, cache_directory, kernel_set=None):
    """Compile two models in one session, compare them with eager mode, and return the report."""
    torch._dynamo.reset()
    session = create_session(config, cache_directory, kernel_set)
    with set_current_vllm_config(config), register_compiled_modules(session):
        modules = [
            GatedModel(width=16, has_projection=True),
            GatedModel(width=24, has_projection=False),
        ]
    for num_tokens in (50, 1, 200):
        for module in modules:
            x = torch.randn(num_tokens, 2 * module.width)
            torch.testing.assert_close(module.requires_grad_(False)(x), module.forward(x))
    for module in modules:
        module.cleanup()
    return session.report.as_dict()


def list_matched_rules(report):
    """Return the model, the start and the matched rules of each range."""
    return [
        (entry["model"], entry["start"], [rule for rule, n in entry["matches"].items() if n])
        for entry in report["ranges"]
    ]


def test_each_model_has_its_own_ranges_rules_and_cache_entries(configure, tmp_path):
    cold, warm = (run_models(configure(dtype="float32"), tmp_path) for _ in range(2))
    max_tokens = get_cpu_kernels().kernels[fused.GATED_LINEAR].max_tokens
    assert list_matched_rules(cold) == [
        ("GatedModel", 1, ["gated_linear"]),
        ("GatedModel", max_tokens + 1, ["silu_mul"]),
        ("GatedModel 2", 1, ["silu_mul"]),
    ]
    assert cold["dynamic_inputs"] == {"x": [0], "GatedModel 2: x": [0]}
    assert (cold["traces"], len(set(cold["cache"]["indexes"]))) == (2, 2)
    assert warm["cache"]["misses"] == []
    assert (warm["traces"], warm["compiles"], warm["ranges"]) == (0, 0, cold["ranges"])


def test_a_failed_self_check_in_the_second_model_recompiles_the_first(configure, tmp_path):
    def run_incorrectly_at_width_48(x):
        return kernels.silu_mul(x) + (x.shape[-1] == 48)

    table = {**get_cpu_kernels().kernels, fused.SILU_MUL: Kernel(run_incorrectly_at_width_48)}
    kernel_set = replace(get_cpu_kernels(), kernels=table)
    try:
        report = run_models(configure(dtype="float32"), tmp_path, kernel_set)
    finally:
        get_cpu_kernels().install("CPU")
    assert [rules for _, _, rules in list_matched_rules(report)] == [["gated_linear"], [], []]
