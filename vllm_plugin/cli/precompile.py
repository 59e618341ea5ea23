"""Fill the compile cache with dummy weights, so that a server with the same flags starts warm."""

import argparse
from typing import Any

from vllm_plugin.cli.explain import collect_reports
from vllm_plugin.cli.output import Result
from vllm_plugin.cli.subprocess_call import call_in_subprocess
from vllm_plugin.report import format_summary


def run_command(args: argparse.Namespace) -> Result:
    """Start the engine, and then start it again to verify that nothing is left to compile."""

    def start_engine() -> list[dict[str, Any]]:
        return call_in_subprocess(collect_reports, args.flags, verbose=args.verbose)[0]["reports"]

    first = start_engine()
    second = start_engine() if any(map(_get_miss_reasons, first)) else first
    directory, lines = first[0]["cache"]["folder"], format_summary(first[0])
    if reasons := list(dict.fromkeys(r for report in second for r in _get_miss_reasons(report))):
        lines.append(f"The next start would still trace or compile: {'; '.join(reasons)}.")
    else:
        lines.append("The next start traces and compiles nothing.")
        lines += [f"The cache directory is {directory}."] if directory else []
    data = {"folder": directory, "faults": reasons, "reports": first}
    return Result(data, "\n".join(lines), succeeded=not reasons)


def _get_miss_reasons(report: dict[str, Any]) -> list[str]:
    """Return why the start of `report` traced, compiled or timed, or else an empty list."""
    if not (report["traces"] or report["compiles"]):
        return ["it times kernels"] if report["kernel_selection"]["timed"] else []
    if report["pipeline"] == "vllm":
        return ["vLLM's own pipeline does not cache all of this model"]
    return report["cache"]["misses"] or ["a subgraph cannot be serialized"]
