"""Run code in forks of an interpreter that has imported vLLM's dependencies, but not vLLM."""

import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support import REPOSITORY_ROOT

PRELOADED_MODULES = "torch._dynamo", "torch._inductor.lowering", "transformers.processing_utils"


@contextmanager
def start_fork_server():
    """Yield a function that is like `python -c code`, and returns a `CompletedProcess`."""

    def run_code(code, environment):
        with tempfile.TemporaryDirectory() as directory:
            paths = [f"{directory}/stdout", f"{directory}/stderr"]
            print(json.dumps([code, environment, paths]), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            return subprocess.CompletedProcess(code, status, *(Path(x).read_text() for x in paths))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], cwd=REPOSITORY_ROOT, **pipes) as server:
        yield run_code


def serve_requests():
    """Fork for each line of stdin, run its code in the child, and print the child's exit status."""
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    assert not {"vllm", "vllm_plugin"} & sys.modules.keys()
    gc.freeze()
    for code, environment, output_paths in map(json.loads, sys.stdin):
        if pid := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
            continue
        for descriptor, path in enumerate(output_paths, 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
        exec(code, {"__name__": "__main__"})
        return


if __name__ == "__main__":
    serve_requests()
