"""Run `vllm serve` on loopback."""

import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

STARTUP_TIMEOUT_SECONDS = 1800
# Ignores the environment's proxy variables.
LOOPBACK_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(NamedTuple):
    """The root URL and the process of a running server."""

    url: str
    process: subprocess.Popen[bytes]


@contextmanager
def run_server(flags: Sequence[str], **popen_options: Any) -> Iterator[Server]:
    """Run `vllm serve` with `flags` on a free port, and yield when it is healthy.

    Args:
        popen_options: Keyword arguments of `subprocess.Popen`.

    Raises:
        ChildProcessError: If the server exits or times out first. Its log has the cause.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", *flags]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + STARTUP_TIMEOUT_SECONDS
    with subprocess.Popen(command, **popen_options) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ChildProcessError(f"vllm serve did not start: {process.returncode=}.")
                time.sleep(0.25)
            yield Server(url, process)
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), LOOPBACK_OPENER.open(f"{url}/health", timeout=5):
        return True
    return False
