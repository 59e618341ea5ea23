"""List the checks of `doctor --full`, and run each in processes of its own.

This module imports vLLM, so only subprocesses may import it. Its process never opens a device, so
that it can fork the checks with all imports done.
"""

import gc
import pkgutil
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_plugin.cli import probes, worker_checks
from vllm_plugin.cli.engine import extend_json_option, parse_engine_args
from vllm_plugin.cli.isolated_call import Outcome, call_isolated
from vllm_plugin.cli.subprocess_call import PROGRESS_PREFIX, format_error
from vllm_plugin.compiler.cache.scratch import get_scratch_directory
from vllm_plugin.ops.definition import OPS_BY_NAME

MAX_LOG_CHARACTERS = 20_000
# Modules that an engine imports late.
PRELOADED_MODULES = (
    "transformers.models.qwen3.modeling_qwen3",
    "vllm.model_executor.models.qwen3",
    "vllm.v1.engine.core",
)


class EngineCheck(NamedTuple):
    """An engine whose tokens are compared with Transformers'.

    Attributes:
        path: The key of `probes.PATH_CHECKS` that the requests follow.
        graph_mode: Its `cudagraph_mode`, or None for `--enforce-eager`.
        family: The key of `probes.SHAPES`.
    """

    path: str
    graph_mode: str | None
    family: str = "qwen3"


PREFILL, PIECEWISE, FULL, FULL_STEP = probes.PATH_CHECKS
ENGINE_CHECKS = {
    "an uncompiled model": EngineCheck(PREFILL, None),
    PREFILL: EngineCheck(PREFILL, "NONE"),
    PIECEWISE: EngineCheck(PIECEWISE, "PIECEWISE"),
    FULL: EngineCheck(FULL, "FULL_DECODE_ONLY"),
    FULL_STEP: EngineCheck(FULL_STEP, "FULL_AND_PIECEWISE"),
    f"{FULL_STEP} of an MoE model": EngineCheck(FULL_STEP, "FULL_DECODE_ONLY", "qwen3_moe"),
}
# A check's name, and its call for each rank, or else the reason to skip it.
Check = tuple[str, list[Callable[[], Any]] | str]


class CheckRunner:
    """Runs the checks whose names contain one of `patterns`, or all if there is none.

    Attributes:
        flags: The user's flags of `vllm serve`.
        results: By the check's name: its `error`, `skipped` reason, `seconds`, `timings` and `log`.
    """

    def __init__(self, flags: list[str], patterns: list[str], timeout_seconds: float) -> None:
        self.flags, self._patterns, self._timeout_seconds = flags, patterns, timeout_seconds
        self.results: dict[str, dict[str, Any]] = {}
        self._directory = Path(tempfile.mkdtemp(dir=get_scratch_directory()))
        self._start_method = "fork"

    def run_checks(self) -> None:
        """Run every check, and store its result."""
        config = self._create_config(rank_count=1)
        _preload_modules(config)
        listing = self._call(self._bind_ranks(config, worker_checks.list_kernels))
        if listing.error:  # An import may have initialised the driver, which a fork cannot use.
            self._start_method = "spawn"
            listing = self._call(self._bind_ranks(config, worker_checks.list_kernels))
        self._record_outcome("opening the device", listing._replace(value=None))
        if listing.error:
            return
        disabled_reasons, device_count = listing.value
        self._run_group("kernels", self._iter_kernel_checks(config, disabled_reasons))
        self._run_group("operators", self._iter_operator_checks(config))
        engines = ((name, self._bind_engine(check, 1)) for name, check in ENGINE_CHECKS.items())
        self._run_group("engines", engines)
        self._run_group("collectives", self._iter_collective_checks(device_count))

    def _run_group(self, group_name: str, checks: Iterator[Check]) -> None:
        """Run the selected `checks`. An error while listing them is a failure of `group_name`."""
        try:
            for name, calls in checks:
                if self._patterns and not any(pattern in name for pattern in self._patterns):
                    continue
                if isinstance(calls, str):
                    self._record_outcome(name, Outcome(None, None, "", 0), skip_reason=calls)
                else:
                    self._record_outcome(name, self._call(calls))
        except Exception as error:
            outcome = Outcome(None, format_error(error), traceback.format_exc(), 0)
            self._record_outcome(group_name, outcome)

    def _iter_operator_checks(self, config: VllmConfig) -> Iterator[Check]:
        for name in current_platform.get_operator_checks():
            task = partial(worker_checks.check_operator, name)
            yield f"operator {name}", self._bind_ranks(config, task)

    def _iter_collective_checks(self, device_count: int | None) -> Iterator[Check]:
        """Yield the checks on several ranks. A `device_count` of None means that it is any."""
        rank_count = max(parse_engine_args(["none", *self.flags]).tensor_parallel_size, 2)
        if device_count is not None and device_count < rank_count:
            yield "collectives", f"{rank_count} ranks exceed the {device_count} visible devices"
            return
        config = self._create_config(rank_count)
        listing = self._call(self._bind_ranks(config, worker_checks.list_kernels))
        self._record_outcome(f"opening {rank_count} devices", listing._replace(value=None))
        if listing.error:
            return
        for name, collective in worker_checks.COLLECTIVES.items():
            task = partial(worker_checks.check_collective, name)
            yield f"collective {name}", self._bind_ranks(config, partial(task, False))
            if collective.is_captured:
                yield f"collective {name} in a graph", self._bind_ranks(config, partial(task, True))
        yield from self._iter_kernel_checks(config, listing.value[0])
        check = ENGINE_CHECKS[FULL_STEP]
        yield f"{FULL_STEP} on {rank_count} ranks", self._bind_engine(check, rank_count)

    def _iter_kernel_checks(
        self, config: VllmConfig, disabled_reasons: dict[str, str | None]
    ) -> Iterator[Check]:
        """Yield the checks of the collective ops if `config` has several ranks, else the others."""
        for name, reason in disabled_reasons.items():
            if OPS_BY_NAME[name].is_collective == (config.parallel_config.world_size > 1):
                task = partial(worker_checks.check_kernel, name)
                yield f"kernel {name}", reason or self._bind_ranks(config, task)

    def _get_flags(self, rank_count: int) -> list[str]:
        sizes = "--pipeline-parallel-size=1", "--data-parallel-size=1"
        return [*self.flags, f"--tensor-parallel-size={rank_count}", *sizes]

    def _create_config(self, rank_count: int) -> VllmConfig:
        """Return the config of a worker that loads no model, with every optional kernel."""
        directory = self._directory / "config"
        probes.create_model_config("qwen3").save_pretrained(directory)
        flags = probes.get_engine_flags(self._get_flags(rank_count), directory)
        settings = {"splice": {"sequence_parallel": True}} if rank_count > 1 else {}
        flags = extend_json_option(flags, "additional_config", settings)
        return parse_engine_args(flags).create_engine_config()

    def _bind_ranks(self, config: VllmConfig, task: Callable[..., Any]) -> list[Callable[[], Any]]:
        """Return a call for each rank of `config`, which runs `task` on that rank's worker."""
        init_method = (self._directory / uuid4().hex).as_uri()
        run = partial(worker_checks.run_on_worker, task, config, init_method)
        return [partial(run, rank) for rank in range(config.parallel_config.world_size)]

    def _bind_engine(self, check: EngineCheck, rank_count: int) -> list[Callable[[], Any]]:
        flags = self._get_flags(rank_count)
        return [partial(_check_engine, check, flags, self._directory / check.family)]

    def _call(self, calls: list[Callable[[], Any]]) -> Outcome:
        return call_isolated(calls, self._timeout_seconds, self._start_method)

    def _record_outcome(self, name: str, outcome: Outcome, skip_reason: str | None = None) -> None:
        """Store and print the result of the check `name`. Of a passed one's log, keep warnings."""
        lines = outcome.log.splitlines()
        log = "\n".join(line for line in lines if outcome.error or "WARNING" in line)
        self.results[name] = {
            "error": outcome.error,
            "skipped": skip_reason,
            "seconds": round(outcome.seconds, 1),
            "timings": outcome.value or [],
            "log": log[-MAX_LOG_CHARACTERS:].splitlines(),
        }
        status = "FAILED" if outcome.error else "skipped" if skip_reason else "ok"
        print(outcome.log)  # For --verbose.
        print(f"{PROGRESS_PREFIX}{name}: {status}", flush=True)


def _preload_modules(config: VllmConfig) -> None:
    """Import what a worker and an engine would, so that no fork has to."""
    with suppress(Exception):  # The check that needs the module reports the error.
        current_platform.register_triton_kernel_overrides()
        for name in config.parallel_config.worker_cls, *PRELOADED_MODULES:
            pkgutil.resolve_name(name)
    gc.freeze()  # A collection in a fork would copy every page.


def _check_engine(check: EngineCheck, flags: list[str], directory: Path) -> None:
    """Raise ValueError if an engine fails `check`. Its model and cache are in `directory`."""
    flags = flags if check.graph_mode else [*flags, "--enforce-eager"]
    graph_mode = check.graph_mode or "NONE"
    with probes.run_small_engine(flags, directory, check.family, graph_mode) as (engine, reference):
        if error := probes.check_path(engine, reference, *probes.PATH_CHECKS[check.path]):
            raise ValueError(error)
