"""Compare the plugin with baselines: start-up time, TTFT, throughput and output agreement."""

import argparse
from dataclasses import asdict, fields

from vllm_plugin.cli import output
from vllm_plugin.cli.bench import agreement
from vllm_plugin.cli.bench.metrics import Metrics, compute_speedups, key_by_label
from vllm_plugin.cli.bench.variant_run import run_variant
from vllm_plugin.cli.bench.variants import PLUGIN, VARIANTS, Variant
from vllm_plugin.cli.bench.workload import Measure, Workload, create_workload
from vllm_plugin.cli.output import CommandError, Result
from vllm_plugin.cli.subprocess_call import call_in_subprocess

MAX_BAR_WIDTH = 24
# The public JSON keys that differ from the fields of `Workload` and `Disagreement`.
JSON_KEYS = {"baselines": "peers", "device_name": "chip", "vocab_size": "vocabulary"}
JSON_KEYS |= {"baseline_token": "peer_token", "baseline_logprob": "peer_logprob"}


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of 1 or more, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `vllm-splice bench` to `parser`. `Workload` has their defaults."""
    add, measures = parser.add_argument, [measure.value for measure in Measure]
    baselines = [name for name in VARIANTS if name != PLUGIN]
    add("--measure", nargs="+", choices=measures, help="default: the first three")
    add("--peers", dest="baselines", nargs="+", choices=baselines, help="the baselines to compare")
    add("--without", nargs="+", default=[], metavar="RULE", help="also run with each rule disabled")
    add("--interface", choices=["llm", "serve"], help="the LLM class (default) or vllm serve")
    add("--batches", nargs="+", type=_parse_count, metavar="N", help="batch sizes for throughput")
    add("--prompt-tokens", type=_parse_count, metavar="N", help="input length")
    add("--new-tokens", type=_parse_count, metavar="N", help="output length")
    add("--prefills", nargs="*", type=_parse_count, metavar="N", help="input lengths for TTFT")
    add("--repeats", type=_parse_count, metavar="N", help="report the median of N runs")
    add("--top-p", type=float, help="sample with this top_p at temperature 0.8, not greedily")
    add("--rate", type=float, help="requests per second of the Poisson load (arrivals)")
    add("--requests", type=_parse_count, metavar="N", help="requests in the Poisson load")
    add("--plot", type=output.parse_output_path, metavar="FILE", help="plot the speedups as SVG")
    parser.set_defaults(measure=Workload.measure, rate=Workload.rate)


def _resolve_workload(args: argparse.Namespace) -> Workload:
    """Return the validated workload. Checks that need no model come first, to fail quickly."""
    measures, is_server = set(args.measure), args.interface == "serve"
    if Measure.ARRIVALS in measures and not (is_server and args.rate > 0):
        raise CommandError("--measure arrivals requires --interface serve and a --rate above 0.")
    if is_server and measures & {Measure.SWEEP, Measure.HOST_TIME}:
        raise CommandError("--measure sweep and host-time require --interface llm.")
    if Measure.HOST_TIME in measures and len(measures) > 1:
        raise CommandError("--measure host-time must run alone: it needs an in-process engine.")
    uses_transformers = any(VARIANTS[name].uses_transformers for name in args.baselines or ())
    if uses_transformers and (args.top_p or measures - {Measure.SPEED, Measure.AGREEMENT}):
        raise CommandError("--peers transformers requires --measure speed agreement, no --top-p.")

    names = {field.name for field in fields(Workload)} - {"flags"}
    options = {name: v for name, v in vars(args).items() if name in names and v is not None}
    workload, _ = call_in_subprocess(
        create_workload, args.flags, options, args.without, verbose=args.verbose
    )
    requires_cuda = any(VARIANTS[name].requires_cuda for name in workload.baselines)
    if workload.device != "cuda" and (requires_cuda or Measure.SWEEP in measures):
        raise CommandError("--measure sweep and the stock baselines require an NVIDIA GPU.")
    # The lengths of the Poisson load reach twice the mean.
    length = (workload.prompt_tokens + workload.new_tokens) * (1 + (Measure.ARRIVALS in measures))
    if length > workload.max_model_len:
        raise CommandError(
            f"Requests of {length} tokens exceed max_model_len={workload.max_model_len}. "
            "Lower --prompt-tokens or --new-tokens."
        )
    return workload


def _format_results(results: dict[str, Metrics], speedups: Metrics) -> str:
    """Return a table with a row for each metric, a column for each variant, and speedup bars."""
    scale, rows = MAX_BAR_WIDTH / max([1, *speedups.values()]), []
    for metric in results[PLUGIN]:
        values = [f"{each[metric]:.5g}" if metric in each else "" for each in results.values()]
        speedup = speedups.get(metric)
        bar = f"{speedup:5.2f} {'#' * round(speedup * scale)}" if speedup else ""
        rows.append([metric.label, *values, bar])
    return output.format_table(("", *results, "Speedup over the best baseline"), rows)


def _serialize_record(record: Workload | agreement.Disagreement) -> dict[str, object]:
    """Return `record` by its JSON keys, without `flags`, which may hold an API key or a token."""
    return {JSON_KEYS.get(name, name): v for name, v in asdict(record).items() if name != "flags"}


def run_command(args: argparse.Namespace) -> Result:
    """Run the plugin and each baseline in turn. The result fails if their outputs disagree."""
    workload, verbose = _resolve_workload(args), args.verbose
    variants = {name: VARIANTS[name] for name in workload.baselines}
    variants |= {f"without {r}": Variant(settings={"disabled_rules": [r]}) for r in args.without}
    # The plugin runs first, because each baseline scores its completions.
    plugin_metrics, to_score = run_variant(PLUGIN, VARIANTS[PLUGIN], workload, [], verbose)
    results, completions = {}, {}
    for name, variant in variants.items():
        results[name], completions[name] = run_variant(name, variant, workload, to_score, verbose)
    results[PLUGIN] = plugin_metrics
    speedups = compute_speedups(plugin_metrics, [results[name] for name in workload.baselines])
    title = f"{workload.model}, {workload.dtype}, on {workload.device_name}"
    sections = [title, _format_results(results, speedups)] if speedups else [title]
    if args.plot and speedups:
        output.render_template(
            "speedups.svg", args.plot, title=title, baselines=workload.baselines, speedups=speedups
        )
    counts, disagreements = {}, {}
    for name in workload.baselines if Measure.AGREEMENT in workload.measure else ():
        rows = agreement.find_disagreements(to_score, completions[name])
        counts[name] = agreement.count_outcomes(len(to_score), rows)
        disagreements[name] = [_serialize_record(row) for row in rows]
        sections.append(agreement.format_comparison(name, counts[name], rows))
    data = {
        "job": _serialize_record(workload),
        "results": {name: key_by_label(metrics) for name, metrics in results.items()},
        "gains": key_by_label(speedups),
        "agreement": counts,
        "disagreements": disagreements,
        "targets": [],  # A public key that has no entries.
    }
    return Result(data, "\n\n".join(sections), not any(c["different"] for c in counts.values()))
