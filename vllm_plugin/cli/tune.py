"""Search for faster tilings of the kernels at a model's shapes, and store them in the cache."""

import argparse
import sys
from typing import Any

from vllm_plugin.cli.explain import CHOICE_HEADER, collect_reports, list_choice_rows
from vllm_plugin.cli.output import CommandError, Result, format_table, parse_seconds
from vllm_plugin.cli.subprocess_call import call_in_subprocess
from vllm_plugin.report import format_selection_summary

DEFAULT_TIME_LIMIT_SECONDS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `vllm-splice tune` to `parser`."""
    parser.add_argument(
        "--time-limit",
        type=parse_seconds,
        default=DEFAULT_TIME_LIMIT_SECONDS,
        metavar="SECONDS",
        help="how long to search, excluding the engine's start (default: %(default)s)",
    )


def run_command(args: argparse.Namespace) -> Result:
    """Start the engine with dummy weights and the search on, and show the choices after it."""
    notice = f"Tuning for up to {args.time_limit:g} s. Ctrl-C keeps the results so far."
    print(notice, file=sys.stderr)
    engine, _ = call_in_subprocess(run_search, args.flags, args.time_limit, verbose=args.verbose)
    if isinstance(engine, str):
        return Result({"nothing_to_tune": engine}, f"There is nothing to tune: {engine}.")
    report = engine["reports"][0]
    selection = report["kernel_selection"]
    tuned_count = sum(choice["tiling"] is not None for choice in selection["choices"])
    lines = [
        format_selection_summary(selection),
        f"Tried {selection['tried_tilings']} tilings. Choices with a tuned one: {tuned_count}.",
    ]
    if untried_count := selection["untried_tilings"]:
        lines.append(f"{untried_count} tilings are untried. Run the command again to continue.")
    lines.append(f"The cache directory is {report['cache']['folder']}.")
    table = format_table(CHOICE_HEADER, list_choice_rows(report))
    data = {"nothing_to_tune": None, "folder": report["cache"]["folder"], **selection}
    return Result(data, "\n".join([table, "", *lines]))


def run_search(flags: list[str], seconds: float) -> dict[str, Any] | str:
    """Return the result of `collect_reports` after a search, or why there is nothing to tune.

    This imports vLLM, so the command calls it in a subprocess.
    """
    from vllm import envs
    from vllm.platforms import current_platform

    from vllm_plugin.cli.engine import extend_json_option, parse_engine_args, require_plugin
    from vllm_plugin.compiler.cache.location import get_cache_parent
    from vllm_plugin.compiler.cache.store import Store
    from vllm_plugin.config import get_resolved_settings

    require_plugin()
    engine_args = parse_engine_args(flags)
    if not current_platform.has_kernel_timer:
        return f"no kernel of the {current_platform.device_type} device competes with a vendor's"
    config = engine_args.create_engine_config()
    settings = get_resolved_settings(config)
    if settings.fallback_reason:
        return f"vLLM's own pipeline serves the model: {settings.fallback_reason}"
    if settings.kernel_selection != "measured":
        raise CommandError(f"splice.kernel_selection={settings.kernel_selection} uses no timings.")
    if envs.VLLM_DISABLE_COMPILE_CACHE:
        raise CommandError("The results need the cache, and VLLM_DISABLE_COMPILE_CACHE is set.")
    store = Store(get_cache_parent(config.compilation_config))
    if not store.is_writable():
        raise CommandError(f"The results need the cache, and {store.get_path('')} is not usable.")
    search = {"splice": {"tiling_search_seconds": seconds}}
    engine = collect_reports(extend_json_option(flags, "additional_config", search))
    if not engine["reports"][0]["kernel_selection"]["choices"]:
        return "the model uses no kernel that competes with a vendor's"
    return engine
