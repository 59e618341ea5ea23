"""Print the message of a start-up error without vLLM's tracebacks.

Why: `vllm serve` prints a traceback of about 80 lines for an invalid setting, and several of them
for an error in the engine's process. The exception itself is unchanged, so a caller can catch it.
Delete when: `vllm serve` reports configuration errors as it does argument errors.
"""

import functools
import logging
import sys
import traceback
from types import TracebackType

from pydantic import ValidationError

from vllm_plugin.log import logger
from vllm_plugin.patches import wrap_function

# By qualified name of a vLLM function: the exceptions from it whose traceback users do not need.
_EXPECTED_ERRORS: dict[str, tuple[type[Exception], ...]] = {
    "EngineArgs.create_engine_config": (ValueError, NotImplementedError),
    # These two report that a child process failed, which has logged the cause itself.
    "wait_for_engine_startup": (RuntimeError,),
    "WorkerProc.wait_for_ready": (Exception,),
}


class UnsupportedError(ValueError):
    """The plugin does not support a setting, a feature or a model on this machine."""


def format_error(error: BaseException) -> str | None:
    """Return the lines to print for `error`, or None if its traceback should be printed."""
    qualnames = (frame.f_code.co_qualname for frame, _ in traceback.walk_tb(error.__traceback__))
    is_expected = isinstance(error, UnsupportedError) or any(
        isinstance(error, _EXPECTED_ERRORS.get(name, ())) for name in qualnames
    )
    if not is_expected or logger.isEnabledFor(logging.DEBUG):
        return None
    if not isinstance(error, ValidationError):
        return str(error)
    lines = []
    for details in error.errors():
        message = details["msg"].removeprefix("Value error, ")
        field = ".".join(map(str, details["loc"]))
        lines.append(f"{error.title}.{field}: {message}" if field else message)
    return "\n".join(lines)


@functools.cache
def install_excepthook() -> None:
    """Print only the message of an expected error that is uncaught in this process."""

    @wrap_function(sys, "excepthook")
    def print_error(
        error_type: type[BaseException], error: BaseException, stack: TracebackType | None
    ) -> None:
        if (message := format_error(error)) is None:
            print_error.__wrapped__(error_type, error, stack)
        else:
            print(f"Error: {message}", file=sys.stderr)
            print("Set VLLM_LOGGING_LEVEL=DEBUG for the traceback.", file=sys.stderr)


@functools.cache
def install_log_filters() -> None:
    """Log only the message of an expected error in the engine's or a worker's process."""
    for name in "vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor":
        logging.getLogger(name).addFilter(_shorten_record)


def _shorten_record(record: logging.LogRecord) -> bool:
    """Replace the traceback of an expected start-up error with its message. Keep every record."""
    error = record.exc_info[1] if record.exc_info else None
    if error and str(record.msg).endswith("failed to start.") and (message := format_error(error)):
        record.msg, record.exc_info = f"{record.msg} {message}", None
        # The process exits with this exception, and multiprocessing would print the traceback.
        sys.tracebacklimit = 0
    return True
