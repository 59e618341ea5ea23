"""Publish the workers' counters on vLLM's `/metrics`, whenever vLLM logs its own."""

import functools
from collections.abc import Iterator
from typing import Any

from prometheus_client import Counter
from vllm.v1.engine.core_client import AsyncMPClient

# The total already added to each counter, because workers report totals, not increments.
_published_totals: dict[Counter, int] = {}


@functools.cache
def _get_counters() -> dict[str, Counter]:
    """Create the counters on first use: vLLM unregisters all `vllm:` ones as it creates its own."""
    descriptions = {
        "steps": ("Model steps, by compile range and by how they ran.", ("range", "path")),
        "graph_replays": ("Steps that replayed graphs.", ()),
        "graph_misses": ("Steps that no graph was captured for.", ()),
        "builds_after_ready": ("Traces and builds since warmup ended.", ()),
    }
    return {
        name: Counter(f"vllm:splice_{name}", text, ("model_name", "engine", *labels))
        for name, (text, labels) in descriptions.items()
    }


def _iter_totals(ranks: list[dict[str, Any]]) -> Iterator[tuple[str, tuple[str, ...], int]]:
    """Yield each counter's name, labels and total. Ranks share their steps, but not builds."""
    steps = [
        ((compile_range, path), count)
        for compile_range, paths in ranks[0]["by_range"].items()
        for path, count in paths.items()
    ]
    yield from (("steps", labels, count) for labels, count in steps)
    yield "graph_replays", (), sum(count for (_, path), count in steps if path != "none")
    yield "graph_misses", (), sum(count for (_, path), count in steps if path == "none")
    yield "builds_after_ready", (), sum(rank["compiles_after_ready"] for rank in ranks)


async def publish_metrics(client: AsyncMPClient, model_name: str) -> None:
    """Fetch the counts through `client`, an API server's engine client, and update the counters."""
    engines = await client.call_utility_all_async("collective_rpc", "get_serving_counts")
    for engine, ranks in zip(client.engine_ranks_managed, engines, strict=True):
        for name, labels, total in _iter_totals(ranks):
            counter = _get_counters()[name].labels(model_name, str(engine), *labels)
            counter.inc(max(total - _published_totals.get(counter, 0), 0))
            _published_totals[counter] = total
