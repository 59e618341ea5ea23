"""Parse and extend the flags of `vllm serve`, and start the engine that they describe.

This module imports vLLM, so only subprocesses may import it.
"""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_plugin.cli.output import MISSING_MODEL, CommandError
from vllm_plugin.devices.detect import get_inactive_reason
from vllm_plugin.devices.platform import SplicePlatform


class _RaisingParser(FlexibleArgumentParser):
    """vLLM's argument parser, which raises CommandError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        """Raise CommandError with `message`."""
        raise CommandError(message)


def _parse_flags(flags: Sequence[str], raw_options: Sequence[str] = ()) -> argparse.Namespace:
    """Parse `flags`. Each of `raw_options` stays the JSON value that the user gave, or None."""
    parser = _RaisingParser()
    serve = make_arg_parser(parser.add_subparsers().add_parser("serve"))
    serve.set_defaults(model=None, **dict.fromkeys(raw_options))
    for action in serve._actions:
        if action.dest in raw_options:
            action.type = json.loads
    args = parser.parse_args(["serve", *flags])
    args.model = args.model_tag or args.model
    if args.model is None:
        raise CommandError(MISSING_MODEL)
    if args.model.startswith(("/", ".", "~")) and not os.path.exists(args.model):
        raise CommandError(f"The model directory {args.model} does not exist.")
    return args


def parse_engine_args(flags: Sequence[str], cls: type[EngineArgs] = AsyncEngineArgs) -> EngineArgs:
    """Return the engine arguments that `vllm serve` derives from `flags`, as a `cls`."""
    return cls.from_cli_args(_parse_flags(flags))


def _merge_nested(base: Any, overrides: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    return base | {key: _merge_nested(base.get(key), value) for key, value in overrides.items()}


def extend_json_option(flags: Sequence[str], name: str, overrides: dict[str, Any]) -> list[str]:
    """Return `flags` with `overrides` merged into the user's value of a JSON option.

    Args:
        name: The option's attribute name, such as `compilation_config`.
    """
    if not overrides:
        return list(flags)
    option = "--" + name.replace("_", "-")
    expected = _merge_nested(getattr(_parse_flags(flags, [name]), name), overrides)
    # Dotted keys replace a whole JSON value, and merge only with keys that use the same prefix.
    candidates = [[option, json.dumps(expected)]] + [
        [f"{prefix}.{key}={json.dumps(value)}" for key, value in overrides.items()]
        for prefix in (option, "-cc")
    ]
    for extra_flags in candidates:
        if getattr(_parse_flags([*flags, *extra_flags], [name]), name) == expected:
            return [*flags, *extra_flags]
    raise CommandError(f"Pass {option} as one JSON value, so that this command can extend it.")


def require_plugin() -> None:
    """Raise CommandError, with the reason, unless vLLM has selected the plugin's platform."""
    if not isinstance(current_platform, SplicePlatform):
        raise CommandError(get_inactive_reason())


@contextmanager
def run_engine(args: EngineArgs) -> Iterator[LLMEngine]:
    """Run an engine with a server's defaults, in this process so that its errors propagate."""
    require_plugin()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    if args.data_parallel_size > 1 and args.create_model_config().is_moe:
        raise CommandError("Only vllm serve can start an MoE model with data_parallel_size > 1.")
    # The data-parallel engines of a dense model are identical, and share their cache entries.
    args.data_parallel_size, args.data_parallel_size_local = 1, None
    engine = LLMEngine.from_engine_args(args, UsageContext.OPENAI_API_SERVER)
    try:
        yield engine
    finally:
        engine.engine_core.shutdown()
