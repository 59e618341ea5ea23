"""The stored timings: one file for each call, shared by all models that make that call."""

from dataclasses import asdict, dataclass, field
from typing import Any

from vllm_plugin.compiler.cache import keys
from vllm_plugin.compiler.cache.store import Store


@dataclass
class Timing:
    """The result of timing one call between two range endpoints. The fields are the stored format.

    Attributes:
        kernel_us, vendor_us: The microseconds of one call, for each case. Empty if not timed.
        untimed_reason: Why it was not timed.
        tiling: The tiling that `kernel_us` is for, or None for the kernel's default.
        alternatives: Each of the kernel's start tilings that was timed, with its `kernel_us`.
        tried_tiling_count: How many of the kernel's tilings the search has tried.
    """

    kernel_us: list[float] = field(default_factory=list)
    vendor_us: list[float] = field(default_factory=list)
    untimed_reason: str | None = None
    tiling: list[int] | None = None
    alternatives: list[tuple[list[int], list[float]]] = field(default_factory=list)
    tried_tiling_count: int = 0


class TimingStore:
    """Reads and writes timings, and keeps those of this process in memory too.

    Args:
        key: The versions, the device and the rank.
    """

    def __init__(self, store: Store, key: keys.Key) -> None:
        self._store = store
        self._key = key
        self._timings: dict[tuple[str, str], Timing] = {}

    def get(self, call: str, cases: str) -> Timing | None:
        """Return the timing of `call` on `cases`, or None. Both arguments are descriptions."""
        if (call, cases) not in self._timings:
            stored = self._read_record(call)["timings"].get(cases)
            if stored is None:
                return None
            self._timings[call, cases] = Timing(**stored)
        return self._timings[call, cases]

    def put(self, call: str, cases: str, timing: Timing, *, is_persistent: bool = True) -> None:
        """Set the timing of `call` on `cases`, in the cache too if `is_persistent`."""
        self._timings[call, cases] = timing
        if is_persistent:
            record = self._read_record(call)
            record["timings"][cases] = asdict(timing)
            self._store.write_json(self._get_name(call), record, indent=1)

    def _get_name(self, call: str) -> str:
        return f"timings/{call.partition('(')[0]}-{keys.hash_json([self._key, call])}.json"

    def _read_record(self, call: str) -> dict[str, Any]:
        empty = {"key": self._key | {"call": call}, "timings": {}}
        return self._store.read_json(self._get_name(call)) or empty
