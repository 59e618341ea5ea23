"""A signal during start-up terminates every process and leaves no temporary directory."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support import REPOSITORY_ROOT
from tests.support.servers import SERVER_ENV, SMALL_ENGINE_FLAGS, wait_until

WORKER_CLASS = "tests.engine.cli.blocked_worker.BlockedWorker"
FLAGS = [*SMALL_ENGINE_FLAGS, "--skip-tokenizer-init", f"--worker-cls={WORKER_CLASS}"]
COMMAND = ["-m", "vllm_plugin.cli"]
SERVE = ["-m", "vllm.entrypoints.cli.main", "serve"]
BENCH_SERVER_FLAGS = ["--interface=serve", "--measure=start-up"]


def is_running(process):
    """Return whether `process` exists and is not a zombie."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def temporary_directory():
    """Yield a short path. `tmp_path` is too long for the paths of vLLM's sockets."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


@contextmanager
def start_until_blocked(arguments, directory):
    """Run Python with `arguments` as a terminal's foreground job, until its worker blocks."""
    marker, log = directory / "blocked", directory / "log"
    environment = os.environ | SERVER_ENV | {"BLOCKED_MARKER": str(marker)}
    environment |= {"TMPDIR": str(directory), "PYTHONPATH": str(REPOSITORY_ROOT)}
    with log.open("w") as output:
        process = psutil.Popen(
            [sys.executable, *arguments],
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
            # A shell starts a background job, such as this test run, with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    descendants = []
    try:
        wait_until(lambda: marker.exists() or process.poll() is not None, timeout=300)
        assert marker.exists(), log.read_text()
        descendants = process.children(recursive=True)
        assert descendants
        yield SimpleNamespace(process=process, log=log)
        wait_until(lambda: not any(map(is_running, [process, *descendants])))
    finally:
        for each in [*descendants, process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def list_scratch_directories(directory):
    """Return the plugin's scratch directories in `directory`."""
    return list(directory.glob("vllm-splice-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interface", "signal_number"),
    [("serve", signal.SIGINT), ("serve", signal.SIGTERM), ("llm", signal.SIGINT)],
)
def test_signal_interrupts_vllm_start_up(model, temporary_directory, interface, signal_number):
    script = f"import vllm; vllm.LLM({model('qwen3')!r}, skip_tokenizer_init=True, "
    script += f"worker_cls={WORKER_CLASS!r})"
    serve = [*SERVE, model("qwen3"), *FLAGS, "--host=127.0.0.1", "--port=0"]
    arguments = serve if interface == "serve" else ["-c", script]
    with start_until_blocked(arguments, temporary_directory) as blocked:
        os.killpg(blocked.process.pid, signal_number)
    assert "KeyboardInterrupt" in blocked.log.read_text()
    # vLLM logs this before its grace period of 5 s.
    assert "send sigterm to process" not in blocked.log.read_text()


@pytest.mark.parametrize(
    ("arguments", "signal_number"),
    [
        (["explain"], signal.SIGTERM),
        pytest.param(["explain"], signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(["bench", *BENCH_SERVER_FLAGS], signal.SIGTERM, marks=pytest.mark.slow),
    ],
    ids=["explain-SIGTERM", "explain-SIGINT", "bench-SIGTERM"],
)
def test_signal_to_the_command_terminates_its_engine(
    model, temporary_directory, arguments, signal_number
):
    with start_until_blocked(
        [*COMMAND, *arguments, model("qwen3"), *FLAGS], temporary_directory
    ) as blocked:
        assert list_scratch_directories(temporary_directory)
        blocked.process.send_signal(signal_number)
        assert blocked.process.wait(30) == 128 + signal_number
    assert not list_scratch_directories(temporary_directory)
    assert "Traceback" not in blocked.log.read_text()


@pytest.mark.slow
def test_next_command_removes_the_scratch_directory_of_a_killed_command(model, temporary_directory):
    arguments = [*COMMAND, "bench", *BENCH_SERVER_FLAGS, model("qwen3"), *FLAGS]
    with start_until_blocked(arguments, temporary_directory) as blocked:
        blocked.process.kill()
    assert list_scratch_directories(temporary_directory)
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    subprocess.run([sys.executable, *COMMAND, "cache", "list"], env=environment, check=False)
    assert not list_scratch_directories(temporary_directory)
