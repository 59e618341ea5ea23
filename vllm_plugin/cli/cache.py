"""List, show, compare, verify and prune the compile cache."""

import math
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from vllm_plugin.cli.output import CommandError, Result, format_megabytes, format_table
from vllm_plugin.compiler.cache.differences import describe_change, diff_keys, format_expression
from vllm_plugin.compiler.cache.inventory import Entry, Inventory
from vllm_plugin.compiler.cache.store import DIRECTORY_NAME

_SECONDS_PER_UNIT = {"s(ec(ond)?s?)?": 1, "min(ute)?s?": 60, "h(ours?)?": 3600}
_SECONDS_PER_UNIT |= {"d(ays?)?": 86400, "w(eeks?)?": 7 * 86400}
_BYTES_PER_UNIT = {"b?": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _BYTES_PER_UNIT |= {f"{_prefix}b?": 1000**_power, f"{_prefix}ib?": 1024**_power}


def _parse_quantity(units: Mapping[str, int], examples: str, text: str) -> float:
    """Return the number in `text` times the factor of its unit. `units` has regexes as keys."""
    for unit, factor in units.items():
        if match := re.fullmatch(rf"(\d+\.?\d*|\.\d+) *{unit}", text.strip(), re.IGNORECASE):
            return float(match[1]) * factor
    raise ArgumentTypeError(f"expected a value such as {examples}, got {text!r}")


def add_actions(parser: ArgumentParser, common: ArgumentParser) -> None:
    """Add the actions of `vllm-splice cache` to `parser`, each with the options of `common`."""
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def add_action(name: str, action: Callable[..., Result], *entries: str) -> ArgumentParser:
        sub = actions.add_parser(name, parents=[common], help=action.__doc__, allow_abbrev=False)
        sub.add_argument("--cache-dir", help="as in --compilation-config; default: VLLM_CACHE_ROOT")
        for entry in entries:
            sub.add_argument(entry, help="an entry's name, or a unique substring of it")
        sub.set_defaults(run=lambda ns: action(Inventory(get_cache_directory(ns.cache_dir)), ns))
        return sub

    add_action("list", _list_entries)
    add_action("show", _show_entry, "entry")
    add_action("diff", _diff_entries, "first", "second")
    add_action("verify", _verify_files)
    prune = add_action("prune", _prune_files)
    ages, sizes = "30d, 12h or 2w", "500MB or 2GiB"
    age = partial(_parse_quantity, _SECONDS_PER_UNIT, ages)
    size = partial(_parse_quantity, _BYTES_PER_UNIT, sizes)
    prune.add_argument("--older-than", type=age, default=math.inf, metavar="AGE", help=ages)
    prune.add_argument("--max-size", type=size, default=math.inf, metavar="SIZE", help=sizes)
    prune.add_argument("--dry-run", action="store_true", help="only report what would be removed")


def get_cache_directory(cache_dir: str | None) -> Path:
    """Return the cache directory as a worker resolves it, without the slow import of vLLM."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "vllm")
    root = Path(cache_dir or os.getenv("VLLM_CACHE_ROOT", default))
    return root.expanduser().absolute() / DIRECTORY_NAME


def _get_key(entry: Entry) -> dict[str, Any]:
    """Return the key of the entry's trace or timings, or else of its first index."""
    records = entry.trace, entry.timings, *entry.indexes
    return next((record["key"] for record in records if record), {})


def _describe_entry(inventory: Inventory, entry: Entry) -> dict[str, Any]:
    key = _get_key(entry)
    return {
        "name": entry.name,
        "model": next((r["model"] for r in (entry.trace, *entry.indexes) if "model" in r), ""),
        "written": datetime.fromtimestamp(entry.written).isoformat(" ", "minutes"),
        "used": datetime.fromtimestamp(entry.used).isoformat(" ", "minutes"),
        "bytes": inventory.get_size(entry.files),
        "plugin": key.get("vllm-splice", ""),
        "rank": key.get("rank", ""),
        "ranges": list(dict.fromkeys(name for index in entry.indexes for name in index["ranges"])),
    }


def _find_entry(inventory: Inventory, text: str) -> Entry:
    entries = [entry for entry in inventory.entries if text in entry.name]
    if len(entries) != 1:
        raise CommandError(f"{len(entries)} entries in {inventory.root} match {text!r}, not one.")
    return entries[0]


def _list_entries(inventory: Inventory, args: Namespace) -> Result:
    """List the entries, least recently used first."""
    entries = [_describe_entry(inventory, entry) for entry in inventory.entries]
    models = [entry for entry in entries if "/" not in entry["name"]]
    header = "Entry", "Model", "Last used", "Size", "Plugin", "Rank", "Ranges"
    rows = []
    for e in models:
        size, ranges = format_megabytes(e["bytes"]), " ".join(e["ranges"])
        rows.append((e["name"], e["model"], e["used"], size, e["plugin"], e["rank"], ranges))
    total = f"{inventory.root}: {format_megabytes(inventory.get_size())}, in {len(models)} entries"
    for prefix, noun in ("triton/", "Triton kernels"), ("timings/", "timed calls"):
        if count := sum(entry["name"].startswith(prefix) for entry in entries):
            total += f" and {count} {noun}"
    total += "."
    data = {"folder": str(inventory.root), "bytes": inventory.get_size(), "entries": entries}
    return Result(data, f"{format_table(header, rows)}\n\n{total}" if rows else total)


def _show_entry(inventory: Inventory, args: Namespace) -> Result:
    """Show an entry's key, matches and files."""
    entry = _find_entry(inventory, args.entry)
    matches, rows = [], []
    for index in entry.indexes:
        for compile_range, stored in index["ranges"].items():
            device, counts = index["key"]["chip"], {r: n for r, n in stored["matches"].items() if n}
            matches.append({"chip": device, "tokens": compile_range, "matches": counts})
            rows.append((device, compile_range, ", ".join(f"{n} {r}" for r, n in counts.items())))
    files = [str(inventory.root / name) for name in sorted(entry.files)]
    data = _describe_entry(inventory, entry)
    data |= {"key": _get_key(entry), "matches": matches, "files": files}
    parts = [
        format_table(("Key (# marks a digest)", "Value"), data["key"].items()),
        f"{entry.name}: {data['model'] or 'unknown model'}, written {data['written']}, "
        f"last used {data['used']}, {format_megabytes(data['bytes'])}",
        format_table(("Device", "Tokens", "Matches"), rows),
        "\n".join(files),
    ]
    return Result(data, "\n\n".join(parts))


def _compare_guards(first: Entry, second: Entry) -> list[str]:
    """Describe each source file, variable and guard expression in which the two traces differ."""
    empty: dict[str, Any] = {"surroundings": {}, "answers": []}
    pair = [entry.trace.get("reads", empty) for entry in (first, second)]
    # A fingerprint, and a label except in the entries of earlier versions.
    old, new = (
        {
            format_expression(guards["answers"], index): [*step[2:], None][:2]
            for index, step in enumerate(guards["answers"])
            if step[2] is not None
        }
        for guards in pair
    )
    absent = [None, "not read"]
    return diff_keys(*(guards["surroundings"] for guards in pair)) + [
        describe_change(name, old.get(name, absent)[1], new.get(name, absent)[1])
        for name in new | old
        if old.get(name, absent)[0] != new.get(name, absent)[0]
    ]


def _diff_entries(inventory: Inventory, args: Namespace) -> Result:
    """Show the settings, versions or guards in which two entries differ."""
    pair = _find_entry(inventory, args.first), _find_entry(inventory, args.second)
    # Different settings cause many guards to differ, so report only the settings in that case.
    changes = diff_keys(*map(_get_key, pair)) or _compare_guards(*pair)
    return Result({"differences": changes}, "\n".join(changes) or "No differences.")


def _verify_files(inventory: Inventory, args: Namespace) -> Result:
    """Check each file's checksum and permissions, and that no entry has a missing file."""
    if not inventory.root.is_dir():
        raise CommandError(f"The cache directory {inventory.root} does not exist.")
    errors, num_files = inventory.find_errors(), len(inventory.files)
    text = "\n".join([*errors, f"{num_files} files checked, {len(errors)} errors."])
    return Result({"files": num_files, "faults": errors}, text, succeeded=not errors)


def _prune_files(inventory: Inventory, args: Namespace) -> Result:
    """Remove corrupt and unreferenced files, and entries by last use or total size."""
    entries, files = inventory.plan_prune(args.older_than, args.max_size)
    names, num_bytes = [entry.name for entry in entries], inventory.get_size(files)
    if not args.dry_run:
        inventory.remove_files(files)
    data = {"entries": names, "files": sorted(files), "bytes": num_bytes}
    verb = "Would remove" if args.dry_run else "Removed"
    counts = f"{len(entries)} entries: {len(files)} files"
    return Result(data, f"{verb} {counts}, {format_megabytes(num_bytes)}.")
