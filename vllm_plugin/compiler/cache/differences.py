"""Describe how two cache keys or two traces differ, for miss reasons and `cache diff`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_MAX_REPORTED_CHANGES = 6
_UNSET = object()


def describe_change(name: str, old: str | None, new: str | None) -> str:
    """Return `name` with its `old` and `new` values. A value of None has been redacted."""
    return name if old == new else f"{name} ({old or 'hidden'} to {new or 'hidden'})"


def diff_keys(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Describe each field in which two keys differ. A value that starts with # is a hash."""
    changes = []
    for name in {**current, **stored}:
        if stored.get(name, _UNSET) != current.get(name, _UNSET):
            values = (str(key.get(name, "unset")) for key in (stored, current))
            old, new = (None if value.startswith("#") else value for value in values)
            changes.append(describe_change(name, old, new))
    return changes


def explain_miss(records: Iterable[Mapping[str, Any]], key: Mapping[str, Any]) -> str:
    """Return the fields in which `key` differs from the most similar key among `records`."""
    diffs = filter(None, (diff_keys(record.get("key", {}), key) for record in records))
    if (changes := min(diffs, key=len, default=None)) is None:
        return "the cache has nothing for this model"
    omitted_count = len(changes) - _MAX_REPORTED_CHANGES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"{', '.join(changes[:_MAX_REPORTED_CHANGES])}{suffix} changed"


def format_expression(expressions: list[Any], index: int) -> str:
    """Return `expressions[index]` with its bases substituted, abbreviated for messages."""
    template, base = expressions[index][:2]
    text = template.format(None if base is None else format_expression(expressions, base))
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
    text = re.sub(r"\._data\[b('\w+')\]", r"[\1]", text)  # An item of `os.environ`.
    text = re.sub(r"\bresolve_name\('([\w.]+):([\w.]+)'\)", r"\1.\2", text)
    return re.sub(r"\b(?:L\[|G\[|import_module\()'([\w.]+)'[\])]", r"\1", text)
