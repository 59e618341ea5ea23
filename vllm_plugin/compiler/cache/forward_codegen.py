"""Generate the Python that replaces Dynamo's rewritten `forward` bytecode on a cache hit.

The generated function fetches the graph's inputs, runs the graph, replays the side effects and
rebuilds the return value.
"""

import inspect
from collections.abc import Sequence
from types import CodeType
from typing import Any

from torch import Tensor
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import LocalSource
from torch._dynamo.variables import (
    ConstantVariable,
    UnspecializedNNModuleVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch.fx import Graph
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import LayerName

from vllm_plugin.compiler.cache.encoding import SerializationError
from vllm_plugin.compiler.cache.expressions import ExpressionTable

_LITERAL_TYPES = (type(None), bool, int, str)
_IMPORTS = """from importlib import import_module
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import LayerName
"""


class ForwardCodegen:
    """Generate `forward` for one trace. Construct it inside the Dynamo backend.

    Args:
        dynamo: Dynamo's output graph, which has the source of each input only during the trace.
        graph: The traced graph.
        variables: Every VariableTracker that the trace created.

    Raises:
        SerializationError: If the trace has a side effect that cannot be replayed.
    """

    def __init__(self, dynamo: OutputGraph, graph: Graph, variables: list[Any]) -> None:
        self._table = ExpressionTable(dynamo, variables)
        self._constants: list[str] = []
        placeholders = graph.find_nodes(op="placeholder")
        self._inputs = [self._add_input(node.meta["grapharg"]) for node in placeholders]
        if dynamo.root_tx.debug_locals:
            raise SerializationError("forward prints or logs")
        self._side_effects = [
            line
            for variable in dynamo.side_effects._get_modified_vars()
            if isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting)
            and not _is_var_kwargs(variable.source, dynamo.root_tx.f_code)
            for line in self._generate_stores(variable, dynamo)
        ]

    def generate_source(self, outputs: Sequence[Any], result: Any) -> str:
        """Return source code that defines `forward(L, G, run)`.

        Args:
            outputs: What the graph returned in the module's first call.
            result: What the module returned in that call.
        """
        # Like Dynamo, look the inputs up on every call: reloading may replace a weight.
        lookups = [
            f"x{index} = {template.format(f'x{base}')}"
            for index, (template, base) in enumerate(self._table.expressions)
        ]
        run = f"outputs = run({', '.join(self._inputs)})"
        body = [*lookups, run, *self._side_effects, f"return {_format_result(result, outputs)}"]
        header = [_IMPORTS, *self._constants, "", "def forward(L, G, run):"]
        return "\n".join([*header, *(f"    {line}" for line in body), ""])

    def _add_input(self, argument: Any) -> str:
        """Return the name of the generated variable that holds Dynamo's GraphArg `argument`."""
        if isinstance(argument.example, LayerName):
            name = f"layer{len(self._constants)}"
            self._constants.append(f"{name} = LayerName({argument.example.value!r})")
            return name
        return f"x{self._table.add_source(argument.source)}"

    def _generate_stores(self, variable: Any, dynamo: OutputGraph) -> list[str]:
        """Return statements that replay the only supported side effect: `obj.attr = constant`."""
        stores: dict[str, Any] = dynamo.side_effects.store_attr_mutations.get(variable, {})
        if not (
            # Their subclasses model dicts and lists, whose items may have changed too.
            type(variable) in (UserDefinedObjectVariable, UnspecializedNNModuleVariable)
            and stores.keys() <= getattr(variable.value, "__dict__", {}).keys()
            and all(
                isinstance(value, ConstantVariable) and type(value.value) in _LITERAL_TYPES
                for value in stores.values()
            )
        ):
            raise SerializationError(f"forward mutates {variable.source.name}")
        owner = self._table.add_source(variable.source)
        return [f"vars(x{owner})[{name!r}] = {value.value!r}" for name, value in stores.items()]


def _is_var_kwargs(source: Any, code: CodeType) -> bool:
    """Return whether `source` is the `**kwargs` dict, whose mutation the caller cannot observe."""
    return isinstance(source, LocalSource) and source.local_name == inspect.getargs(code).varkw


def _format_result(value: Any, outputs: Sequence[Any]) -> str:
    """Return an expression that rebuilds `value` from the graph's `outputs`."""
    if value is None:
        return "None"
    if isinstance(value, Tensor):
        indices = [index for index, output in enumerate(outputs) if output is value]
        if len(indices) != 1 or vars(value):
            raise SerializationError(
                "forward returns a tensor that is not exactly one plain graph output"
            )
        return f"outputs[{indices[0]}]"
    if type(value) in (tuple, list):
        items = "".join(f"{_format_result(item, outputs)}, " for item in value).rstrip()
        return f"({items})" if type(value) is tuple else f"[{items}]"
    if type(value) is IntermediateTensors:  # From every pipeline stage except the last.
        items = ", ".join(f"{key!r}: {_format_result(x, outputs)}" for key, x in value.items())
        return f"IntermediateTensors({{{items}}})"
    raise SerializationError(f"forward returns a {type(value).__name__}")
