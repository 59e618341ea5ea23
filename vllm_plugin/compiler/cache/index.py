"""The index of one graph under one set of rules: the files to load for each compile range."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from vllm_plugin.compiler.cache import keys
from vllm_plugin.compiler.cache.differences import explain_miss
from vllm_plugin.compiler.cache.store import Store
from vllm_plugin.compiler.trace import Trace
from vllm_plugin.log import logger
from vllm_plugin.ranges import TokenRange


@dataclass
class RangeEntry:
    """Everything needed to run a compile range without its graph.

    The field names are the stored format. File names are relative to the cache's root.

    Attributes:
        matches: The rewrite count of each rule.
        declined: Each rule's reason for declining.
        layer: The launches of a median layer, before and after fusion.
        model: The file of the stitching graph, which calls the pieces.
        pieces: The file of each piece.
        compiled: The files of the pieces that Inductor compiled.
        inputs: For each piece, the names of its inputs in the whole graph, joined by spaces.
        buffers: The static buffers into which results of splitting ops are copied for replay.
        constants: The attributes of the traced module that the stitching graph reads.
        calls: The distinct calls of fused ops, as JSON text, for the self-check.
        selection: A hash of the kernel choices for which it was fused.
    """

    matches: dict[str, int]
    declined: dict[str, str]
    layer: list[list[dict[str, Any]]]
    model: str = ""
    pieces: dict[str, str] = field(default_factory=dict)
    compiled: list[str] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)
    buffers: list[str] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)
    calls: str = ""
    selection: str = ""


class RangeIndex:
    """The stored RangeEntry of each compile range, for one graph and one key.

    Args:
        store: The store that holds the index.
        trace: The graph, whose directory holds the index.
        key: Everything else on which the entries depend. If None, the index is in memory only.
        is_reusable: If false, the index starts empty. It is still saved, so that the inventory
            can attribute its files.

    Attributes:
        path: The index's file, once it has been loaded or saved.
        probe_result: The result of `probe_size_limited_rules`, or None if it is not stored.
    """

    def __init__(
        self, store: Store, trace: Trace, key: keys.Key | None, *, is_reusable: bool = True
    ) -> None:
        self._store = store
        self._name = None if key is None else f"{trace.directory}/index-{keys.hash_json(key)}.json"
        stored = store.read_json(self._name) if self._name and is_reusable else None
        self.path: Path | None = store.get_path(self._name) if self._name and stored else None
        empty: dict[str, Any] = {"model": trace.model_name, "key": key, "ranges": {}}
        self._record = stored or empty
        self.probe_result = self._record.get("ranged_rules")
        self._is_dirty = not stored
        if key is not None and is_reusable and not stored:
            records = store.iter_records(f"{trace.directory}/index-*.json")
            logger.info("Fusing the model: %s.", explain_miss(records, key))

    def get(self, compile_range: TokenRange, selection: str) -> RangeEntry | None:
        """Return the entry of `compile_range` if it was fused for `selection`, or None."""
        entry = self._record["ranges"].get(str(compile_range))
        return RangeEntry(**entry) if entry and entry["selection"] == selection else None

    def put(self, compile_range: TokenRange, entry: RangeEntry) -> None:
        """Set the entry of `compile_range` in memory."""
        if entry != self.get(compile_range, entry.selection):
            self._record["ranges"][str(compile_range)] = asdict(entry)
            self._is_dirty = True

    def save(self) -> None:
        """Write the index to the store if it has changed."""
        if self._name and self._is_dirty:
            record = self._record | {"ranged_rules": self.probe_result}
            self.path = self._store.write_json(self._name, record, indent=1)
