"""Detect changes, after capture, to the Python code that graphs replace."""

import enum
from collections.abc import Sequence

from vllm_plugin.log import logger
from vllm_plugin.steps.guards import Guard, GuardSet


class CodeChange(enum.IntEnum):
    """Which graphs are stale. Each value includes those of the one before.

    Attributes:
        SAMPLING: The logits or the sampler changed, which only full-step graphs contain.
        FORWARD: The call of the model changed, which every full graph contains.
    """

    NONE = 0
    SAMPLING = 1
    FORWARD = 2


class CodeMonitor:
    """Compares guards before each batch. Graphs are valid again once a change is undone.

    Attributes:
        shared_change: The largest change of any rank, when the ranks last exchanged theirs.
        change: The result of the latest `update_change`.
    """

    def __init__(
        self, forward_guards: Sequence[Guard] = (), sampling_guards: Sequence[Guard] = ()
    ) -> None:
        self._forward_guards = GuardSet(forward_guards)
        self._all_guards = GuardSet([*forward_guards, *sampling_guards])
        self.shared_change = self.change = CodeChange.NONE

    def find_change(self, include_addresses: bool = True) -> CodeChange:
        """Return this rank's change. A tensor that moved counts if `include_addresses`."""
        if self._all_guards.is_unchanged():
            return CodeChange.NONE
        if not self._forward_guards.is_unchanged():
            return CodeChange.FORWARD
        if include_addresses or self._all_guards.list_changes(include_addresses=False):
            return CodeChange.SAMPLING
        return CodeChange.NONE

    def update_change(self) -> bool:
        """Recompute `change`, and return whether it has a new value."""
        change = max(self.find_change(), self.shared_change)
        if change is self.change:
            return False
        self.change = change
        if change:
            logger.info(
                "Running fallback steps%s while these differ from their state at capture: %s.",
                " without graphs" if change is CodeChange.FORWARD else "",
                ", ".join(self._all_guards.list_changes()) or "another rank's model or sampler",
            )
        return True
