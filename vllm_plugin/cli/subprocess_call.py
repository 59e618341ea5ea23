"""Call a function in a subprocess, which isolates the command from vLLM's logs and crashes."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_plugin.cli.output import CommandError
from vllm_plugin.compiler.cache.scratch import get_scratch_directory, remove_abandoned_scratch

# Between SIGTERM and SIGKILL to the subprocess's process group.
TERMINATE_TIMEOUT_SECONDS = 1
# The subprocess's lines that start with this are shown even without --verbose.
PROGRESS_PREFIX = "Checked "
_LOGGED_ERROR = re.compile(r"\b\w*(?:Error|Exception): (.+)")
# When one of vLLM's child processes fails, it logs the cause and its parent raises one of these.
_GENERIC_VLLM_ERROR = re.compile("root cause|exception in a background process")


def call_in_subprocess[T](
    function: Callable[..., T], *args: Any, verbose: bool, env: Mapping[str, str | None] = {}
) -> tuple[T, str]:
    """Return the value of `function(*args)` and the output of the subprocess that ran it.

    Args:
        function: A module-level function. It must import vLLM and torch in its body, because the
            caller imports its module. Its arguments and its return value are pickled.
        verbose: Whether to copy the subprocess's output to stderr.
        env: Environment variables to set, or to unset where the value is None.

    Raises:
        CommandError: If `function` raises or the subprocess crashes.
    """
    overrides = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_COLOR": "0", **env}
    variables = {"VLLM_HOST_IP": "127.0.0.1", **os.environ, **overrides}
    env = {name: value for name, value in variables.items() if value is not None}
    with tempfile.TemporaryDirectory(dir=get_scratch_directory()) as directory:
        (path := Path(directory, "call")).write_bytes(pickle.dumps((function, args)))
        # -P prevents the import of a directory named vllm in the working directory.
        status, log = _run_process_group([sys.executable, "-P", "-m", __name__, path], env, verbose)
        path = path.with_name("result")
        result = pickle.loads(path.read_bytes()) if path.exists() else _describe_crash(status, log)
    if not isinstance(result, Exception):
        return result, log
    raise CommandError(find_root_cause(result, log))


def find_root_cause(error: Exception | str, log: str) -> str:
    """Return the message of `error`, or the first in `log` if it only reports a child's failure."""
    if isinstance(error, ChildProcessError) or _GENERIC_VLLM_ERROR.search(str(error)):
        return next(iter(_LOGGED_ERROR.findall(log)), str(error))
    return str(error)


def _run_process_group(
    command: list[str | Path], env: Mapping[str, str], verbose: bool
) -> tuple[int, str]:
    """Return the exit status and output of `command`, after killing every process it started."""
    lines: list[str] = []

    def read_output() -> None:
        with process.stdout as output:  # type: ignore[union-attr]
            for line in output:
                lines.append(line)
                if verbose or line.startswith(PROGRESS_PREFIX):
                    with suppress(BrokenPipeError):  # An unread pipe would block the subprocess.
                        print(line, end="", file=sys.stderr)

    process = subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.PIPE,  # For `_exit_with_parent`.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    reader = threading.Thread(target=read_output, daemon=True)
    with process.stdin:  # type: ignore[union-attr]
        try:
            reader.start()
            process.wait()
        finally:
            # The output ends when the last process exits. SIGTERM comes first because
            # multiprocessing's resource tracker survives it, to remove shared memory.
            for signal_number in signal.SIGTERM, signal.SIGKILL:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal_number)
                reader.join(TERMINATE_TIMEOUT_SECONDS)
            process.wait()
            remove_abandoned_scratch()  # The killed processes could not remove theirs.
    return process.returncode, "".join(lines)


def _exit_with_parent() -> None:
    """Kill this process group when stdin closes, which happens if the command is killed."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def describe_exit(status: int) -> str | None:
    """Return a process's exit `status` as text. A negative one is a signal."""
    return signal.strsignal(-status) if status < 0 else f"exit status {status}"


def _describe_crash(status: int, log: str) -> CommandError:
    cause = describe_exit(status)
    last_line = log.strip().rpartition("\n")[2] or "none"
    return CommandError(f"The vLLM process terminated ({cause}). Last log line: {last_line}")


def format_error(error: Exception) -> str:
    """Return the message of `error`, with its type if the message alone may be unclear."""
    # pydantic wraps the messages of vLLM's and the plugin's validators.
    if callable(get_errors := getattr(error, "errors", None)):
        return "; ".join(each["msg"].removeprefix("Value error, ") for each in get_errors())
    is_descriptive = isinstance(error, CommandError | ValueError | OSError | RuntimeError)
    return str(error) if is_descriptive else f"{type(error).__name__}: {error}"


def _execute_call(path: Path) -> None:
    """Run the call that is pickled at `path`, and pickle its value or error next to it."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    function, args = pickle.loads(path.read_bytes())
    path.unlink()  # The arguments may hold an API key or a token.
    try:
        result = function(*args)
    except Exception as error:
        traceback.print_exc()
        # The parent cannot unpickle vLLM's exception types without importing vLLM.
        result = error if type(error) is ChildProcessError else CommandError(format_error(error))
    path.with_name("result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _execute_call(Path(sys.argv[1]))
