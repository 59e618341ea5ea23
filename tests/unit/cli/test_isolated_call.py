"""A check's exception, crash or hang becomes a result, and its report has no secrets."""

import contextlib
import os
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.marks import ignore_fork_warning
from vllm_plugin.cli.isolated_call import call_isolated
from vllm_plugin.cli.secret_filter import MIN_SECRET_LENGTH, remove_secrets

pytestmark = ignore_fork_warning


def raise_error():
    raise ValueError("max_abs_error=3")


def crash_process():
    os.kill(os.getpid(), signal.SIGSEGV)


def block_with_a_child(path):
    path.write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)


def test_each_call_runs_in_its_own_process():
    outcome = call_isolated([os.getpid, partial(os.write, 2, b"from the second")], 60)
    assert (outcome.error, outcome.log) == (None, "from the second")
    assert outcome.value != os.getpid() and not psutil.pid_exists(outcome.value)


@pytest.mark.parametrize(
    ("call", "expected"), [(raise_error, "max_abs_error=3"), (crash_process, "Segmentation fault")]
)
def test_a_failure_ends_the_other_calls_and_logs_its_stack(call, expected):
    outcome = call_isolated([partial(time.sleep, 600), call], 600)
    assert expected in outcome.error
    assert f"in {call.__name__}" in outcome.log


def test_a_timeout_logs_the_stack_and_kills_the_descendants(tmp_path):
    outcome = call_isolated([partial(block_with_a_child, tmp_path / "pid")], 1)
    assert "timeout of 1 s" in outcome.error
    assert "in block_with_a_child" in outcome.log
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE


def test_secrets_are_replaced_by_their_names(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdef")
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("USE_AUTH", "1")
    flags = [
        "--api-key",
        "first-key",
        "second-key",
        "--hf_token=hf_abcdef123",
        "--dtype",
        "float16",
    ]
    lines = ["hf_abcdef123 hf_abcdef second-key", "/home/someone/a.py 1 float16", "s3://a:b@host/c"]
    assert remove_secrets({"log": lines, "seconds": 1}, flags) == {
        "log": ["<--hf_token> $HF_TOKEN <--api-key>", "$HOME/a.py 1 float16", "s3://host/c"],
        "seconds": 1,
    }


@given(st.text('ab"\\é/', min_size=MIN_SECRET_LENGTH), st.text(), st.text())
def test_a_secret_is_removed_wherever_it_occurs(secret, before, after):
    filtered = remove_secrets({"checks": {"name": before + secret + after}}, ["--api-key", secret])
    assert secret not in filtered["checks"]["name"]
