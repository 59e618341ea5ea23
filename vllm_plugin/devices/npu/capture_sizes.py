"""Select the sizes to capture when the device limits the number of graphs."""

from collections.abc import Sequence

from vllm.config import ParallelConfig

# Of the 1984 streams of an Atlas A3. torch_npu's stream pools and the driver need the others.
MAX_GRAPH_STREAMS = 1800
# What an HCCL communicator holds by itself, and what it adds to a graph with its collectives.
COMMUNICATOR_STREAMS, COLLECTIVE_STREAMS = 40, 2


def get_max_graph_count(parallel: ParallelConfig) -> int:
    """Return how many graphs of one rank fit in the streams of a driver that limits them."""
    captured_count = (parallel.tensor_parallel_size > 1) + (parallel.data_parallel_size > 1)
    # Pipeline stages communicate outside the graphs, with both of their neighbours.
    communicator_count = captured_count + 2 * (parallel.pipeline_parallel_size > 1)
    stream_count = MAX_GRAPH_STREAMS - communicator_count * COMMUNICATOR_STREAMS
    return stream_count // (1 + captured_count * COLLECTIVE_STREAMS)


def subsample_evenly(sizes: Sequence[int], count: int) -> list[int]:
    """Return at most `count` evenly spaced `sizes` (ascending), with the largest and smallest."""
    if count >= len(sizes):
        return list(sizes)
    if count <= 1:
        return list(sizes[len(sizes) - count :])
    return [sizes[index * (len(sizes) - 1) // (count - 1)] for index in range(count)]


def subsample_capture_sizes(
    piecewise: list[int], decode: list[int], num_pieces: int, num_variants: int, max_graphs: int
) -> tuple[list[int], list[int]]:
    """Return the `piecewise` and `decode` sizes that fit in `max_graphs` graphs.

    A piecewise size takes `num_pieces` graphs, and a decode size `num_variants`. Decode sizes are
    cheap and serve most steps, so up to half of the graphs are reserved for them.
    """
    num_reserved = min(len(decode), (max_graphs // num_variants + 1) // 2) * num_variants
    piecewise = subsample_evenly(piecewise, (max_graphs - num_reserved) // num_pieces)
    num_remaining = max_graphs - len(piecewise) * num_pieces
    return piecewise, subsample_evenly(decode, num_remaining // num_variants)
