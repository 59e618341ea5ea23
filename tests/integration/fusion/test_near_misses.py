"""On a perturbed graph, each rule preserves the outputs and the mutations, or declines."""

import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from tests.support.attention_layer import AttentionLayer
from tests.support.graphs import SMALL, clone_tensors, fuse_function, get_cpu_kernels
from tests.support.marks import cpu_only
from tests.support.rule_variants import ROW_SHAPES, VARIANTS, ModelOps, create_operands
from vllm_plugin.fusion.rules import RULES, quantized_outputs
from vllm_plugin.ops import fused
from vllm_plugin.ops.fp8 import FP8_DTYPE
from vllm_plugin.ops.kernel_set import Kernel, Softmax

pytestmark = cpu_only

IMMEDIATE_CHANGES = {
    "another dtype": lambda x: x.bfloat16(),
    "a wider dtype": lambda x: x.double(),
    "a view": lambda x: x[None].view(x.shape),
    "flattened view": lambda x: x.reshape(-1).view(x.shape),
    "another rank": lambda x: x[None],
    "padded rows": lambda x: torch.cat((x, x), -1)[..., : x.shape[-1]],
    "strided columns": lambda x: torch.stack((x, x), -1)[..., 0],
    "column-major": lambda x: x.mT.contiguous().mT,
    "broadcast row": lambda x: x[:1],
    "written before": lambda x: x.mul_(2),
}
# Each is applied at a later hook, or after the variant has returned.
DEFERRED_CHANGES = {
    "read": lambda x: x.clone(),
    "returned": lambda x: x,
    "written": lambda x: x.mul_(2),
    "written through a view": lambda x: x[:1].add_(1),
}
# These are applied to an operand before tracing, so they add no node to the graph.
LAYOUTS = ["another dtype", "padded rows", "strided columns", "column-major"]
# A hook index, or a delay, that is larger than any variant's hook count.
AFTER_LAST_HOOK = 99


class Perturber:
    """The hooks of a ModelOps. `plan` maps a hook index to a change and its delay in hooks."""

    def __init__(self, plan):
        self.plan, self.hook_count, self.pending, self.results = plan, 0, [], []

    def perturb_tensor(self, x):
        """Return `x` with this hook's immediate change, or schedule its deferred change."""
        self.hook_count += 1
        self.run_pending(self.hook_count)
        change, delay = self.plan.get(self.hook_count, (None, 0))
        if change in DEFERRED_CHANGES:
            self.pending.append((self.hook_count + delay, change, x))
        return IMMEDIATE_CHANGES[change](x) if change in IMMEDIATE_CHANGES else x

    def perturb_constant(self, value):
        """Return `value`, doubled if the plan includes this hook."""
        self.hook_count += 1
        return 2 * value if self.hook_count in self.plan else value

    def run_pending(self, hook_index):
        """Apply the deferred changes that are due at `hook_index`, and keep their results."""
        self.results += [
            DEFERRED_CHANGES[change](x)
            for due_index, change, x in self.pending
            if due_index <= hook_index
        ]
        self.pending = [item for item in self.pending if item[0] > hook_index]


@functools.cache
def build_reference_kernels():
    """Return a kernel set in which every op runs its reference, at any token count."""
    table = {op: Kernel(op.reference) for op in fused.OPS.values()}
    softmax = Softmax(0.25, 0, 0.0)
    return replace(
        get_cpu_kernels(), kernels=table, get_inductor_target=None, get_softmax=lambda _: softmax
    )


def assert_outputs_close(actual, expected, has_16_bits):
    """Compare two trees of tensors. `has_16_bits` says that an intermediate was bfloat16."""
    for output, reference in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (output.dtype, output.shape) == (reference.dtype, reference.shape)
        # One quantisation level of an 8-bit result, or a few rounding errors of any other.
        rtol = {torch.int8: 1 / 127, FP8_DTYPE: 1 / 14}.get(reference.dtype, 0)
        rtol += 0.02 if has_16_bits else 1e-5
        atol = rtol * reference.double().abs().max().item() if reference.numel() else 0
        torch.testing.assert_close(output.double(), reference.double(), rtol=0, atol=atol)


@pytest.fixture(scope="module")
def layer(model):
    """Return one attention layer for all variants."""
    return AttentionLayer(model)


@pytest.mark.parametrize("example_count", [4, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("rule", "variant"), VARIANTS, ids=[rule for rule, _ in VARIANTS])
def test_fusion_preserves_the_results_of_a_perturbed_variant(layer, rule, variant, example_count):
    def run_variant(operands, perturber):
        result = variant(
            ModelOps(
                operands, perturber.perturb_tensor, perturber.perturb_constant, layer.attention
            )
        )
        perturber.run_pending(AFTER_LAST_HOOK)
        final_operands = [operands[name] * 1 for name in used_names if not name.startswith("fp8_")]
        return result, perturber.results, final_operands

    def check_plan(plan, operands):
        def run_perturbed(*values):
            return run_variant(dict(zip(operands, values, strict=True)), Perturber(plan))

        per_token_names = used_names.keys() & {*ROW_SHAPES, "positions"}
        dynamic_dims = {index: 0 for index, name in enumerate(operands) if name in per_token_names}
        options = {"compile_range": SMALL, "kernels": build_reference_kernels()}
        options["layers"] = layer.config.compilation_config.static_forward_context
        result = layer.run_step(
            lambda: fuse_function(run_perturbed, list(operands.values()), dynamic_dims, **options)
        )[0]
        has_16_bits = any(x.dtype == torch.bfloat16 for x in operands.values()) or any(
            change == "another dtype" for change, _ in plan.values()
        )
        assert_outputs_close(
            layer.run_step(result.run), layer.run_step(result.run_unfused), has_16_bits
        )
        return result.matches

    class RecordingDict(dict):
        def __getitem__(self, name):
            used_names[name] = None
            return super().__getitem__(name)

    used_names, hook_counter = {}, Perturber({})
    layer.run_step(lambda: run_variant(RecordingDict(create_operands()), hook_counter))
    assert check_plan({}, create_operands())[rule] == 1

    changes = st.tuples(
        st.sampled_from([*DEFERRED_CHANGES, *IMMEDIATE_CHANGES]),
        st.sampled_from([1, 2, 4, AFTER_LAST_HOOK]),
    )
    plans = st.dictionaries(st.integers(1, hook_counter.hook_count), changes, max_size=2)
    layouts = st.dictionaries(
        st.sampled_from(list(used_names)), st.sampled_from(LAYOUTS), max_size=1
    )

    @settings(max_examples=example_count, suppress_health_check=list(HealthCheck))
    @given(plans, layouts)
    def check_example(plan, layouts):
        assume(plan or layouts)
        operands = create_operands()
        try:
            operands |= {
                name: IMMEDIATE_CHANGES[change](operands[name]) for name, change in layouts.items()
            }
            layer.run_step(lambda: run_variant(clone_tensors(operands), Perturber(plan)))
        except (RuntimeError, IndexError, ValueError, AssertionError, NotImplementedError):
            assume(False)  # torch itself rejects this program.
        check_plan(plan, operands)

    check_example()


def test_every_rule_has_a_variant():
    # `linear_all_reduce` needs several ranks, so tests/npu covers it.
    # The MoE and MLA rules need their layers, and have tests of their own.
    others = {"linear_all_reduce", "moe_add", "moe", "latent_rope_kv_write"}
    others |= {rule.name for rule in quantized_outputs.RULES}  # These need vLLM's CUDA ops.
    others |= {"lora_linear_add", "lora_gated_linear", "lora_linear"}  # See test_lora_rules.py.
    others |= {"all_reduce_norm", "quantized_all_reduce_norm"}  # See test_all_reduce_rules.py.
    others |= {"sequence_parallel", "linear_reduce_scatter"}  # See test_sequence_parallel.py.
    others |= {"mrope_cos_sin"}  # Its own tests trace vLLM's layer.
    others |= {"packed_rope_kv_write"}  # `rope_attention` precedes it here. See tests/npu.
    # The tests of the quantised linear ops trace vLLM's kernel classes.
    others |= {rule.name for rule in RULES if {"is_gated", "factor"} <= set(rule.op.parameters)}
    assert {rule.name for rule in RULES} - {rule for rule, _ in VARIANTS} == others
