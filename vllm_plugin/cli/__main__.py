"""Parse the command line, run one subcommand, and print its result."""

import argparse
import importlib.metadata
import json
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from vllm_plugin.cli import cache, doctor, explain, precompile, tune
from vllm_plugin.cli.bench import command as bench
from vllm_plugin.cli.output import MISSING_MODEL, CommandError, escape_control_characters
from vllm_plugin.compiler.cache.scratch import remove_abandoned_scratch

EXIT_CODES = "Exit codes: 0 success, 1 a check failed, 2 the command could not run."


def _create_parser() -> argparse.ArgumentParser:
    description = "Diagnose, inspect, precompile, tune and benchmark the vllm-splice plugin."
    parser = argparse.ArgumentParser("vllm-splice", description=description, epilog=EXIT_CODES)
    version = importlib.metadata.version("vllm-splice")
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--json", action="store_true", help="print the result as JSON")

    def add_engine_command(name: str, module: ModuleType) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            parents=[common],
            help=module.__doc__,
            description=module.__doc__,
            usage=f"vllm-splice {name}{'' if module is doctor else ' MODEL'} [options] [flags]",
            epilog=f"All other flags are parsed as flags of `vllm serve`. {EXIT_CODES}",
            allow_abbrev=False,
        )
        command.add_argument("--verbose", action="store_true", help="show vLLM's log")
        command.set_defaults(run=module.run_command, accepts_engine_flags=True)
        return command

    doctor.add_arguments(add_engine_command("doctor", doctor))
    explain.add_arguments(add_engine_command("explain", explain))
    add_engine_command("precompile", precompile)
    tune.add_arguments(add_engine_command("tune", tune))
    bench.add_arguments(add_engine_command("bench", bench))
    cache.add_actions(commands.add_parser("cache", help=cache.__doc__, epilog=EXIT_CODES), common)
    return parser


def _exit_on_sigterm(*args: object) -> None:
    """Raise SystemExit, so that subprocesses are killed and temporary directories are removed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one must not interrupt the cleanup.
    sys.exit(128 + signal.SIGTERM)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit code."""
    parser = _create_parser()
    args, flags = parser.parse_known_args(argv)
    if flags and not getattr(args, "accepts_engine_flags", False):
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    args.flags = flags
    remove_abandoned_scratch()
    previous_handler = signal.signal(signal.SIGTERM, _exit_on_sigterm)
    try:
        if not flags and args.run in (precompile.run_command, tune.run_command, bench.run_command):
            raise CommandError(MISSING_MODEL)
        result = args.run(args)
    except (CommandError, OSError) as error:
        if args.json:
            print(json.dumps({"error": str(error)}))
        print(f"vllm-splice: error: {escape_control_characters(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # A reader such as `head` may exit early.
    text = json.dumps(result.data, indent=1) if args.json else result.text
    print(escape_control_characters(text))
    return 0 if result.succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
