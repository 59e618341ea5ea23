"""Show which fusion rules matched in a model or a running server, and why the others did not."""

import argparse
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from vllm_plugin.cli import output, report_client
from vllm_plugin.cli.output import MISSING_MODEL, CommandError, Result, format_table
from vllm_plugin.cli.subprocess_call import call_in_subprocess
from vllm_plugin.patches.report_route import describe_engine, read_generated_code
from vllm_plugin.ranges import TokenRange
from vllm_plugin.report import NO_KERNEL_REASON, NO_MATCH_REASON, format_summary

CHOICE_HEADER = "Model", "Tokens", "Op", "Shape", "Selected", "Plugin / vendor, microseconds"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `vllm-splice explain` to `parser`."""
    parser.usage = f"{parser.usage}\n       vllm-splice explain --url URL [options]"
    add = parser.add_argument
    add("--html", type=output.parse_output_path, metavar="FILE", help="also write an HTML report")
    add("--url", help="a running server, such as localhost:8000, instead of MODEL")
    # `vllm serve` accepts several keys, and its flags must remain valid here.
    add("--api-key", nargs="+", metavar="KEY", help="the key for --url (default: VLLM_API_KEY)")


def run_command(args: argparse.Namespace) -> Result:
    """Explain the server at `--url`, or else an engine that is started with dummy weights."""
    if args.url is not None:
        return _explain_server(args)
    if not args.flags:
        raise CommandError(f"{MISSING_MODEL} Or pass --url for a running server.")
    engine, _ = call_in_subprocess(collect_reports, args.flags, verbose=args.verbose)
    code = read_generated_code(engine["reports"][0]) if args.html else {}
    return _format_report(engine, code, args.html, serving_lines=[])


def collect_reports(flags: list[str]) -> dict[str, Any]:
    """Start an engine with dummy weights, and return its model and each rank's compile report.

    This imports vLLM, so the command calls it in a subprocess.
    """
    from vllm_plugin.cli.engine import parse_engine_args, run_engine

    args = parse_engine_args(flags)
    args.load_format, args.model_loader_extra_config = "dummy", {}
    with run_engine(args) as engine:
        model = engine.model_config
        return describe_engine(model.model, model, engine.collective_rpc("compile_report"))


def _explain_server(args: argparse.Namespace) -> Result:
    if args.flags:
        raise CommandError("--url takes no MODEL and no flags of vllm serve.")
    url = report_client.normalize_url(args.url)
    api_key = args.api_key[0] if args.api_key else os.environ.get("VLLM_API_KEY", "")
    engine = report_client.fetch_report(url, api_key.strip(), with_code=bool(args.html))
    try:
        # The paths in the report are the server's, so no local file is read.
        code = engine.pop("code", {})
        return _format_report(engine, code, args.html, _summarize_serving(engine["reports"][0]))
    except OSError:
        raise
    except Exception as error:  # Any value can be missing, or of any type.
        raise CommandError(
            f"The response of {url} is not a compile report that this version can read "
            f"({type(error).__name__}). Use the server's version of vllm-splice."
        ) from None


def _summarize_serving(report: dict[str, Any]) -> list[str]:
    """Return lines that count the steps and the compilations since warmup."""
    steps = report["steps"]
    lines = [
        f"Since warmup: {steps['whole']} full-step graph replays in {steps['rounds']} multi-step "
        f"batches, {sum(steps['ordinary'].values())} fallback steps, "
        f"{report['compiles_after_ready']} traces and compilations."
    ]
    if error := steps["self_check_error"]:
        lines.append(f"  Full-step graphs failed their self-check: {error}")
    lines += [f"  Fallback steps, {reason}: {n}." for reason, n in steps["ordinary"].items()]
    lines += [f"  Compiled, {name}: {n}." for name, n in report["built_after_ready"].items()]
    return lines


def _format_report(
    engine: dict[str, Any], code: dict[str, str], html: Path | None, serving_lines: list[str]
) -> Result:
    """Format the first rank's report as text, and as a page at `html` if that is given."""
    report = engine["reports"][0]
    title = f"{engine['model']} ({', '.join(engine['architectures'])}, {engine['dtype']})"
    lines = [*format_summary(report), *serving_lines]
    if reason := report["packing"]["disabled_reason"]:
        lines.append(f"No weight has a 12-bit copy, because {reason}.")
    ranges = [_describe_range(entry) for entry in report["ranges"]]
    choices = list_choice_rows(report)
    tables = [format_table(CHOICE_HEADER, choices)] if choices else []
    text = "\n\n".join(["\n".join([title, *lines]), *tables, *_format_ranges(ranges)])
    if html:
        values = {"summary": lines, "ranges": ranges, "code": code}
        values |= {"choice_header": CHOICE_HEADER, "choices": choices}
        output.render_template("explain.html", html, title=title, report=report, **values)
    return Result(engine, text)


def list_choice_rows(report: dict[str, Any]) -> list[tuple[str, ...]]:
    """Return a row under CHOICE_HEADER for each kernel choice, with its least favourable case."""
    rows: list[tuple[str, ...]] = []
    for choice in report["kernel_selection"]["choices"]:
        timing = max(choice["timings"], key=lambda t: t["plugin_us"] - t["vendor_us"], default=None)
        times = "not timed"
        if timing:
            times = f"{timing['plugin_us']:.1f} / {timing['vendor_us']:.1f} ({timing['case']})"
        selected = choice["competitor"] if choice["selected"] == "vendor" else "plugin"
        selected += ", tuned" if choice["tiling"] and choice["selected"] == "plugin" else ""
        tokens = str(TokenRange(choice["start"], choice["end"]))
        rows.append((choice["model"], tokens, choice["op"], choice["shape"], selected, times))
    return rows


def _describe_range(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the report's `entry` for a compile range, with the fields that are displayed."""
    by_reason = defaultdict(list)
    for rule, reason in entry["declined"].items():
        by_reason[reason].append(rule)
    # A declined match is more informative than a missing kernel or pattern, so it comes first.
    reasons = sorted(by_reason.items(), key=lambda x: x[0] in (NO_KERNEL_REASON, NO_MATCH_REASON))
    return entry | {
        "tokens": str(TokenRange(entry["start"], entry["end"])),
        "launches": " -> ".join(str(len(side)) for side in entry["layer"].values() if side),
        "sizes": " ".join(map(str, entry["captured_sizes"])) or "none",
        "matched": {rule: count for rule, count in entry["matches"].items() if count},
        "reasons": reasons,
    }


def _format_ranges(ranges: list[dict[str, Any]]) -> list[str]:
    header = "Model", "Tokens", "Launches per layer", "Captured sizes"
    rows = [(r["model"], r["tokens"], r["launches"], r["sizes"]) for r in ranges]
    parts = [format_table(header, rows)] if rows else []
    for entry in ranges:
        matched = ", ".join(f"{count} {rule}" for rule, count in entry["matched"].items())
        lines = [f"{entry['model']}, {entry['tokens']} tokens", f"  Matched: {matched or 'none'}"]
        lines += [f"  Declined, {reason}: {', '.join(rules)}" for reason, rules in entry["reasons"]]
        parts.append("\n".join([*lines, "  Code:", *(f"    {path}" for path in entry["code"])]))
    return parts
