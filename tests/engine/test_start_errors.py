"""`vllm serve` reports a rejection in a few lines. No model here has weights to load."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.support.features import Deployment, save_config
from tests.support.servers import SERVER_ENV

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="limits of the CPU device")
SERVE = "from vllm.entrypoints.cli.main import main; main()"
FLAGS = ["--host=127.0.0.1", "--port=0", "--skip-tokenizer-init"]
# Leaves the rejection to the layer's constructor, as for a variant that no config key reveals.
SKIP_CONFIG_CHECKS = """
from vllm_plugin.devices import support
support.check_config_support = lambda *_: None
"""


def run_serve(family, directory, *flags, setup="", **variables):
    """Return the exit status and the output of a server that is expected not to start."""
    save_config(Deployment(family=family), directory)
    result = subprocess.run(
        [sys.executable, "-c", setup + SERVE, "serve", str(directory), *FLAGS, *flags],
        env=os.environ | SERVER_ENV | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=200,
    )
    return result.returncode, result.stdout


@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        ("bloom", [], "ALiBi"),
        pytest.param(
            "qwen3", ["--attention-backend=FLASH_ATTN"], "FLASH_ATTN", marks=pytest.mark.slow
        ),
        pytest.param("qwen3", ["--enable-sleep-mode"], "Sleep mode", marks=pytest.mark.slow),
        pytest.param(
            "qwen3", ["--additional-config.Splice.a=1"], "'Splice'", marks=pytest.mark.slow
        ),
    ],
)
def test_a_rejection_is_two_lines_before_any_engine_starts(tmp_path, family, flags, expected):
    status, output = run_serve(family, tmp_path, *flags)
    *_, error, hint = output.splitlines()
    assert status == 1
    assert expected in error.partition("Error: ")[2]
    assert "VLLM_LOGGING_LEVEL=DEBUG" in hint
    assert "Traceback" not in output
    assert "EngineCore" not in output


@pytest.mark.slow
def test_debug_logging_keeps_the_traceback(tmp_path):
    _, output = run_serve("qwen3", tmp_path, "--cpu-offload-gb=1", VLLM_LOGGING_LEVEL="DEBUG")
    assert "in create_engine_config" in output


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [1, 2])
def test_a_rejection_in_a_worker_has_no_traceback(tmp_path, rank_count):
    status, output = run_serve(
        "bloom",
        tmp_path,
        f"--tensor-parallel-size={rank_count}",
        setup=SKIP_CONFIG_CHECKS,
        VLLM_WORKER_MULTIPROC_METHOD="fork",
    )
    assert status == 1
    assert re.search("failed to start.*ALiBi", output)
    assert "Traceback" not in output
