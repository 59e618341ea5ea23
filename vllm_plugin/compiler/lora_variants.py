"""Compile the one trace of a module with LoRA layers twice: with their ops, and without."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import Graph, Node
from torch.utils._pytree import tree_map_only

from vllm_plugin.compiler.compiled_model import CompiledModel
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.trace import Trace
from vllm_plugin.fx.values import TensorSpec, get_value, set_value
from vllm_plugin.ops.lora import LORA_EXPAND


class LoraVariants:
    """Takes the place of the `CompiledModel` `base`, which then runs the batches without adapters.

    Without the LoRA ops the graph is the base model's, so it is fused into the same kernels.
    """

    def __init__(self, session: CompileSession, base: CompiledModel) -> None:
        self.config = base.config
        self._base, self._lora = base, CompiledModel(session, base.config, f"{base.name} with LoRA")
        self._base.runs_lora, self._lora.runs_lora = False, True
        session.models.append(self._lora)

    def set_trace(self, trace: Trace) -> None:
        """Give each variant its graph. Both take all the inputs of `trace`."""
        load_graph = partial(remove_lora_ops, trace)
        self._base.set_trace(replace(trace, load_graph=load_graph, variant="without LoRA"))
        self._lora.set_trace(trace)

    def run(self, *inputs: Any) -> Any:
        """Run the variant of the current batch."""
        for model in self._base, self._lora:  # Memory profiling must compile both.
            model.ensure_compiled()
        return (self._lora if self._lora.is_selected else self._base).run(*inputs)


def remove_lora_ops(trace: Trace) -> Graph:
    """Return a copy of the graph of `trace` without the adapters' terms."""
    graph, storages = trace.copy_module().graph, {}
    for node in graph.find_nodes(op="call_function", target=LORA_EXPAND.target):
        base_output = node.all_input_nodes[0]
        storages[get_value(node).storage] = get_value(base_output).storage
        node.replace_all_uses_with(base_output)
        _erase_with_operands(node)

    def update_storage(spec: TensorSpec) -> TensorSpec:
        return replace(spec, storage=storages.get(spec.storage, spec.storage))

    for node in graph.nodes:
        set_value(node, tree_map_only(TensorSpec, update_storage, get_value(node)))
    return graph


def _erase_with_operands(node: Node) -> None:
    """Erase `node` if it has no users, and then the nodes that only it used."""
    if node.op != "placeholder" and not (node.users or node._erased):
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in operands:
            _erase_with_operands(operand)
