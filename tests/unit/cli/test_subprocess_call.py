"""`call_in_subprocess` returns values, converts errors and crashes, and leaves no process."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from vllm_plugin.cli.output import CommandError
from vllm_plugin.cli.subprocess_call import call_in_subprocess


def test_value_and_output_are_returned(monkeypatch):
    monkeypatch.setenv("REMOVED", "1")
    env, script = {"ADDED": "2", "REMOVED": None}, "echo ${ADDED}${REMOVED}"
    assert call_in_subprocess(os.system, script, verbose=False, env=env) == (0, "2\n")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("raise ValueError('size=3')", "size=3"),
        ("raise KeyError('size')", "KeyError: 'size'"),
        ("print('ValueError: size=3', flush=True); raise ChildProcessError('server')", "size=3"),
        ("print('OSError: size=3', flush=True); raise RuntimeError('See root cause')", "size=3"),
    ],
)
def test_exception_becomes_a_command_error_with_the_cause(source, expected):
    with pytest.raises(CommandError) as error:
        call_in_subprocess(exec, source, verbose=False)
    assert str(error.value) == expected


def test_crash_becomes_a_command_error():
    with pytest.raises(CommandError, match=signal.strsignal(signal.SIGABRT)):
        call_in_subprocess(os.abort, verbose=False)


def test_crash_leaves_no_process(tmp_path):
    """The orphan ignores SIGTERM and holds the output pipe open, as a starting engine does."""
    script = f"trap '' TERM; sleep 600 & echo $! > {tmp_path}/pid; kill -KILL $PPID"
    with pytest.raises(CommandError, match=signal.strsignal(signal.SIGKILL)):
        call_in_subprocess(os.system, script, verbose=False)
    with suppress(psutil.NoSuchProcess):
        orphan = psutil.Process(int((tmp_path / "pid").read_text()))
        psutil.wait_procs([orphan], timeout=1)
        assert orphan.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("module", ["vllm_plugin.cli.__main__", "vllm_plugin.cli.subprocess_call"])
def test_parent_imports_no_heavy_package(module):
    script = "import sys; sys.modules.update(vllm=None, torch=None, numpy=None, psutil=None); "
    subprocess.run([sys.executable, "-c", f"{script}import {module}"], check=True)
