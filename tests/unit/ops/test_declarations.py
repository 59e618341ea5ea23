"""Each fused op's declaration is consistent with its reference and with its torch schema."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from vllm_plugin.compiler.check_inputs import create_arguments, get_sample_specs
from vllm_plugin.fx.values import NUM_TOKENS, substitute_symbols
from vllm_plugin.ops import fused
from vllm_plugin.ops.check_spec import CheckRequest
from vllm_plugin.ops.kernel_set import Kernel, KernelSet

OPS = list(fused.OPS.values())


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_declared_names_are_parameters(op):
    check = op.check
    names = {*op.mutated_parameters, *op.scale_parameters, *check.generated_parameters}
    names |= {*check.output_dims, check.kv_cache_parameter, check.window_parameter}
    assert names - {None} <= set(op.parameters)


@pytest.mark.parametrize("op", [op for op in OPS if not op.is_collective], ids=lambda op: op.name)
def test_the_reference_has_the_declared_outputs_and_mutations(op):
    specs = substitute_symbols(
        get_sample_specs(op, torch.bfloat16, torch.device("cpu")), {NUM_TOKENS: 3}
    )
    assert len(specs) == len(op.described_parameters)
    kernels = KernelSet("cpu", {op: Kernel(op.reference)}, frozenset())
    arguments = create_arguments(op, specs, kernels, [CheckRequest(20)] * 3)
    before = {name: x.clone() for name, x in arguments.items() if isinstance(x, torch.Tensor)}

    outputs = op.reference(*op.pack_arguments(arguments.values()))

    mutated = {name for name, x in before.items() if not x.float().equal(arguments[name].float())}
    # A kernel may leave anything in a parameter whose contents the self-check ignores.
    scratch = {name for name, x in op.check.decode_outputs(arguments).items() if x is None}
    assert mutated | scratch == set(op.mutated_parameters)
    # An empty output is added by the wrapper, only to order ops.
    declared = [(shape, dtype) for shape, dtype in op.infer_outputs(*specs) if shape != (0,)]
    assert [(x.shape, x.dtype) for x in tree_leaves(outputs) if x is not None] == declared


def test_a_schema_lists_the_fields_of_records_and_hides_the_kv_cache():
    arguments = fused.ROPE_ATTENTION.target._schema.arguments
    fields = *fused.RotaryInputs._fields, *fused.RotaryOptions._fields, *fused.Softmax._fields
    assert [argument.name for argument in arguments] == [*fields, "output", "layer_name"]
    assert [argument.name for argument in arguments if argument.is_write] == ["output"]
