"""List the kernel launches of one model layer, which the report shows before and after fusion."""

from itertools import pairwise
from statistics import median_low
from typing import Any

from torch.fx import Graph, Node

from vllm_plugin.fx.nodes import get_op_name, get_storages, get_written_storages, is_view
from vllm_plugin.ops import ATTENTION_OP, GATED_DELTA_OP, LATENT_ATTENTION_OP
from vllm_plugin.ops.definition import OPS

_ATTENTION_OPS = ATTENTION_OP, GATED_DELTA_OP, LATENT_ATTENTION_OP


def list_layer_launches(graph: Graph) -> list[dict[str, Any]]:
    """Return the launches of the layer that has the median launch count.

    A layer starts after one attention call and ends with the next, so the result is empty if
    `graph` has fewer than two. Each launch is a dict with its `op` name and, in `reads`, the
    indices of the earlier launches whose results it reads.
    """
    launches = list(filter(_is_launch, graph.nodes))
    ends = [index + 1 for index, node in enumerate(launches) if _is_attention(node)]
    layers = [launches[start:end] for start, end in pairwise(ends)]
    median_count = median_low(map(len, layers)) if layers else 0
    median_layer = next((layer for layer in layers if len(layer) == median_count), [])
    descriptions = []
    writers: dict[object, int] = {}
    for index, node in enumerate(median_layer):
        input_storages = get_storages(*node.all_input_nodes)
        reads = {writers[storage] for storage in input_storages & writers.keys()}
        name = get_op_name(node) or getattr(node.target, "__name__", node.name)
        descriptions.append({"op": name, "reads": sorted(reads)})
        writers |= dict.fromkeys(get_storages(node) | get_written_storages(node), index)
    return descriptions


def _is_launch(node: Node) -> bool:
    """Return whether `node` reads a tensor and is not a view, an allocation or a size query."""
    is_metadata = is_view(node) or get_op_name(node) in ("empty", "new_empty", "size")
    reads_tensor = bool(get_storages(*node.all_input_nodes))
    return node.op.startswith("call") and reads_tensor and not is_metadata


def _is_attention(node: Node) -> bool:
    op = OPS.get(node.target)
    return (op.wrapped_op if op else get_op_name(node)) in _ATTENTION_OPS
