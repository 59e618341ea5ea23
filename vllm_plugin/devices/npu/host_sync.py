"""Detect the ops of an eager forward pass that synchronise the host, which no graph can capture.

torch_npu's `set_sync_debug_mode` does not report blocking copies.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_plugin.capture.host_reads import synchronizes_device

aten = torch.ops.aten
# The ops of any other namespace may be Python functions, so their inner ops are inspected.
_NATIVE_NAMESPACES = {"aten", "c10d", "npu"}
_NPU_DISPATCH_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)


class HostSyncDetector(TorchDispatchMode):
    """A dispatch mode that records the first synchronising ops of a forward pass.

    Args:
        splitting_ops: The ops that run between piecewise graphs, where they may synchronise.

    Attributes:
        first_op: The name of the first synchronising op, or None.
        first_op_in_piece: The name of the first one outside the `splitting_ops`, or None.
    """

    def __init__(self, splitting_ops: Collection[str]) -> None:
        super().__init__()
        self.first_op: str | None = None
        self.first_op_in_piece: str | None = None
        self._splitting_ops = splitting_ops
        self._splitting_op_depth = 0

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Run `op`, and record it if it is the first that synchronises."""
        kwargs = kwargs or {}
        inputs = _get_tensors((args, kwargs))
        if op.namespace not in _NATIVE_NAMESPACES and not all(t.is_cpu for t in inputs):
            is_splitting_op = op._schema.name in self._splitting_ops
            self._splitting_op_depth += is_splitting_op
            with self:  # The mode stays active for the ops inside the custom op.
                results = op.redispatch(_NPU_DISPATCH_KEYS, *args, **kwargs)
            self._splitting_op_depth -= is_splitting_op
            return results
        results = op(*args, **kwargs)
        if _is_host_device_copy(op, inputs, _get_tensors(results)) or (
            not all(t.is_cpu for t in inputs) and synchronizes_device(op, args, kwargs)
        ):
            self.first_op = self.first_op or str(op)
            if not self._splitting_op_depth:
                self.first_op_in_piece = self.first_op_in_piece or str(op)
        return results


def _get_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_host_device_copy(op: OpOverload, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    """Return whether `op` moves data between the host and the device."""
    if all(tensor.is_cpu for tensor in inputs + outputs):
        return False
    if op is aten.lift_fresh.default:  # The result of `torch.tensor(values, device=...)`.
        return inputs[0].dim() > 0
    # A 0-dimensional host input is passed as a scalar, and an empty tensor has no data.
    host_data = [t for t in inputs if t.is_cpu and t.dim()] + [t for t in outputs if t.is_cpu]
    return any(tensor.numel() for tensor in host_data)
