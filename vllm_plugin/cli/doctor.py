"""Check the installation, the platform, the cache, and every kernel and graph on the device."""

import argparse
import importlib.metadata
import json
import os
import platform
from typing import Any

from vllm_plugin.cli import cache, probes
from vllm_plugin.cli.output import (
    CommandError,
    Result,
    format_megabytes,
    format_table,
    parse_output_path,
    parse_seconds,
)
from vllm_plugin.cli.secret_filter import remove_secrets
from vllm_plugin.cli.subprocess_call import call_in_subprocess
from vllm_plugin.compiler.cache.inventory import Inventory

PACKAGES = "vllm-splice", "vllm", "torch", "transformers", "triton", "torch_npu", "ray"
DEFAULT_OUTPUT = "vllm-splice-doctor.json"
DEFAULT_TIMEOUT_SECONDS = 300
TIMING_HEADER = "Op", "First input", "Fused, µs", "Unfused, µs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `vllm-splice doctor` to `parser`."""
    parser.add_argument(
        "--full",
        action="store_true",
        help="check each operator, graph mode and collective in its own process, time the fused "
        "ops, and write a report",
    )
    parser.add_argument(
        "--output",
        type=parse_output_path,
        metavar="FILE",
        help=f"with --full, the report's path (default: {DEFAULT_OUTPUT})",
    )
    parser.add_argument(
        "--timeout",
        type=parse_seconds,
        metavar="SECONDS",
        help=f"with --full, the limit for each check (default: {DEFAULT_TIMEOUT_SECONDS})",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="with --full, run only the checks whose names contain TEXT; may be repeated",
    )


def run_command(args: argparse.Namespace) -> Result:
    """Return the environment's `facts`, and the `checks`, each with its error or None."""
    if args.full:
        return _run_full_checks(args)
    if args.output or args.timeout or args.only:
        raise CommandError("--output, --timeout and --only need --full.")
    facts, checks = _inspect_installation(args)
    if checks["platform"] is None:
        try:
            checks |= call_in_subprocess(probes.check_device, args.flags, verbose=args.verbose)[0]
        except CommandError as error:
            checks["a small model's start"] = str(error)
    return _format_result({"facts": facts, "checks": checks})


def _run_full_checks(args: argparse.Namespace) -> Result:
    """Also return each check's `details`, and write all of it to the report's file."""
    try:
        path = args.output or parse_output_path(DEFAULT_OUTPUT)
    except argparse.ArgumentTypeError as error:
        raise CommandError(f"{error}. Set --output.") from None
    facts, checks = _inspect_installation(args)
    details: dict[str, dict[str, Any]] = {}
    if checks["platform"] is None:
        arguments = args.flags, args.only, args.timeout or DEFAULT_TIMEOUT_SECONDS
        try:
            details, _ = call_in_subprocess(
                probes.check_device_fully, *arguments, verbose=args.verbose
            )
        except CommandError as error:
            checks["a small model's config"] = str(error)
    if not any(checks.values()) and not any(result["error"] for result in details.values()):
        for pattern in args.only:
            if not any(pattern in name for name in details):
                raise CommandError(f"No check's name contains --only {pattern!r}.")
    checks |= {name: result.pop("error") for name, result in details.items()}
    data = remove_secrets({"facts": facts, "checks": checks, "details": details}, args.flags)
    path.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")
    result = _format_result(data)
    return result._replace(text=f"{result.text}\nWrote {path}. Attach it to your report.")


def _format_result(data: dict[str, Any]) -> Result:
    """Return `data` with its text: tables of the facts, any timings and the checks."""
    checks, details = data["checks"], data.get("details", {})
    tables = [format_table(("Fact", "Value"), data["facts"].items())]
    timing_rows = [
        (name.removeprefix("kernel "), *timing.values())
        for name, result in details.items()
        for timing in result["timings"]
    ]
    if timing_rows:
        tables.append(format_table(TIMING_HEADER, timing_rows))
    statuses = {
        name: "ok" if error is None else f"FAILED: {error}" for name, error in checks.items()
    }
    skipped = {name: f"skipped: {x['skipped']}" for name, x in details.items() if x["skipped"]}
    tables.append(format_table(("Check", "Result"), (statuses | skipped).items()))
    num_failed = sum(error is not None for error in checks.values())
    total = f"{num_failed} of {len(checks)} checks failed." if num_failed else "All checks passed."
    total += f" Skipped: {len(skipped)}." if skipped else ""
    return Result(data, "\n\n".join([*tables, total]), not num_failed)


def _inspect_installation(args: argparse.Namespace) -> tuple[dict[str, str], dict[str, str | None]]:
    """Return the environment's facts, and the error or None of the platform and the cache."""
    facts = {"Python": platform.python_version(), "system": platform.platform()}
    for name in PACKAGES:
        distribution = next(iter(importlib.metadata.distributions(name=name)), None)
        facts[name] = distribution.version if distribution else "not installed"
    try:
        info, _ = call_in_subprocess(probes.inspect_platform, args.flags, verbose=args.verbose)
    except CommandError as error:
        info = probes.PlatformInfo({}, platform_error=str(error))
    if info.flags_error:
        raise CommandError(info.flags_error)
    facts |= info.facts
    checks = {"platform": info.platform_error}

    directory = cache.get_cache_directory(info.cache_dir)
    try:
        inventory = Inventory(directory)
        size = format_megabytes(inventory.get_size())
        facts["cache"] = f"{directory}: {len(inventory.entries)} entries, {size}"
        ancestor = next(path for path in (directory, *directory.parents) if path.exists())
        facts["cache"] += "" if os.access(ancestor, os.W_OK) else ", read-only"
        checks["cache"] = "; ".join(inventory.find_errors()[:3]) or None
    except OSError as error:
        facts["cache"], checks["cache"] = str(directory), str(error)
    return facts, checks
