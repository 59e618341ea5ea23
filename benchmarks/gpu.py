"""Benchmark the plugin against stock vLLM on one GPU, and write the results into the docs.

Start-up is CPU-bound, so the engines of a group start concurrently. They are timed one at a time.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from itertools import batched
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks import tables
from benchmarks.cases import CASE_NAMES, GROUPS, Case, Group
from benchmarks.models import MODELS, save_model_files
from vllm_plugin.cli.bench.metrics import Metrics, describe_empty_profile
from vllm_plugin.cli.bench.variant_run import run_variant
from vllm_plugin.cli.bench.variants import PLUGIN, VARIANTS
from vllm_plugin.cli.bench.workload import Measure

# A case, and the name of one of its variants.
type Job = tuple[Case, str]


def _run_process(case: Case, variant: str, models: Path, log: Path, parent: Connection) -> None:
    """Run one variant of `case` in this process, with all output redirected to the file `log`."""
    os.environ.update({"OMP_NUM_THREADS": "1"} | VARIANTS[variant].env)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    from benchmarks.measurements import run_engine  # Imports vLLM, which reads the environment.

    run_engine(case, variant, models, parent)


def describe_machine() -> str:
    """Return the GPU, the processor count and the versions that the results depend on."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    versions = (f"{name} {version(name)}" for name in ("vllm", "torch", "triton"))
    gpu = subprocess.check_output(query, text=True).strip()
    return ", ".join([gpu, f"{len(os.sched_getaffinity(0))} cores", *versions])


def _time_engines(
    jobs: Sequence[Job], models: Path, log_directory: Path
) -> Iterator[tuple[Job, Metrics]]:
    """Start the engines of `jobs` together, and yield the metrics of each one that runs."""
    context, start_time, engines = multiprocessing.get_context("spawn"), time.monotonic(), []
    # All connections close before any process is joined, so the engines shut down concurrently.
    with ExitStack() as joins, ExitStack() as connections:
        for case, variant in jobs:
            log = log_directory / f"{case.name}-{variant}.log".replace(", ", "-")
            pipe, end = map(connections.enter_context, context.Pipe())
            args = case, variant, models, log, end
            (process := context.Process(target=_run_process, args=args)).start()
            end.close()
            joins.callback(process.join)
            engines.append((case, variant, log, pipe))
        for *_, pipe in engines:
            pipe.poll(timeout=None)  # Until the engine is ready or its process has exited.
        for case, variant, log, pipe in engines:
            print(f"{time.monotonic() - start_time:4.0f} s: timing {case.name}, {variant}")
            try:
                pipe.recv()
                pipe.send(None)
                results = pipe.recv()
            except (EOFError, ConnectionError):
                print(f"The engine failed. See {log}.")
                continue
            if case.workload.lacks_device_times(results):
                print(f"Warning: {describe_empty_profile(variant)} See {log}.")
            yield (case, variant), results


def _run_jobs(group: Group, models: Path, log_directory: Path) -> Iterator[tuple[Job, Metrics]]:
    """Yield the metrics of each variant of each case of `group`, unless its engine fails."""
    jobs = []
    for case in group.cases:
        for variant in (*case.workload.baselines, PLUGIN):
            if Measure.START_UP in case.workload.measure:
                workload = case.resolve_workload(models)
                results, _ = run_variant(variant, VARIANTS[variant], workload, [], verbose=False)
                yield (case, variant), results
            else:
                jobs.append((case, variant))
    for concurrent_jobs in batched(jobs, group.max_engines or max(len(jobs), 1)):
        yield from _time_engines(concurrent_jobs, models, log_directory)


def measure_group(group: Group, models: Path, log_directory: Path) -> bool:
    """Record each case whose engines all ran, and return whether every case did."""
    incomplete: dict[Case, dict[str, Metrics]] = {case: {} for case in group.cases}
    for (case, variant), results in _run_jobs(group, models, log_directory):
        incomplete[case][variant] = results
        if len(incomplete[case]) > len(case.workload.baselines):
            tables.record_case(case, describe_machine(), incomplete.pop(case))
    return not incomplete


def main() -> int:
    """Run the chosen cases. The exit status is 1 if an engine failed."""
    parser = argparse.ArgumentParser("make bench-gpu", description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASE_NAMES, default=CASE_NAMES)
    parser.add_argument("--log-directory", type=Path, default=Path("build/bench-gpu"))
    arguments = parser.parse_args()
    names, log_directory = arguments.cases, arguments.log_directory
    log_directory.mkdir(parents=True, exist_ok=True)
    succeeded = True
    with tempfile.TemporaryDirectory() as models:
        for model in MODELS:
            save_model_files(model, Path(models, model))
        for group in GROUPS:
            selected = group._replace(cases=tuple(c for c in group.cases if c.name in names))
            succeeded &= measure_group(selected, Path(models), log_directory)
    tables.update_page()
    print(tables.format_cases(), tables.format_verdicts(), sep="\n")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
