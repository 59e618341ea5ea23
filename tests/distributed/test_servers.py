"""Several ranks behind `vllm serve`."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.engines import assert_greedy_tokens, create_prompts
from tests.support.servers import get_counter_total, run_small_server, wait_until

pytestmark = pytest.mark.slow


def assert_greedy_completion(server, model_directory, prompt, headers=None):
    """Assert that the server's greedy completion of `prompt` matches Transformers."""
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    body["return_token_ids"] = True
    response = httpx.post(f"{server.url}/v1/completions", json=body, headers=headers, timeout=60)
    assert_greedy_tokens(
        model_directory, prompt, response.raise_for_status().json()["choices"][0]["token_ids"]
    )


def kill_and_wait(server, title):
    """Kill the server's child process named `title`, and wait for the whole server to exit."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    next(child for child in children if title in " ".join(child.cmdline())).kill()
    server.process.wait(timeout=90)
    assert not psutil.wait_procs(children, timeout=30)[1]


def test_each_data_parallel_engine_serves_and_reports_metrics(model, tmp_path):
    model_directory, log = model("qwen3"), tmp_path / "log"
    with run_small_server(model_directory, "--data-parallel-size", "2", log=log) as server:

        def request_completion(rank, prompt):
            assert_greedy_completion(
                server, model_directory, prompt, {"X-data-parallel-rank": str(rank)}
            )

        with ThreadPoolExecutor(4) as clients:
            list(clients.map(request_completion, [0, 1] * 4, create_prompts(*range(1, 80, 10))))
        for rank in "01":
            assert get_counter_total(server.url, "generation_tokens", engine=rank) == 32
            wait_until(
                lambda rank=rank: get_counter_total(
                    server.url, "splice_steps", engine=rank, path="whole"
                )
            )
        kill_and_wait(server, "EngineCore_DP1")
    assert len(re.findall(r"range 1-\d+ .* 4 gated_linear", log.read_text())) == 2
    assert "died" in log.read_text() or "exited unexpectedly" in log.read_text()


@pytest.mark.parametrize(
    ("flag", "rank"), [("--tensor-parallel-size", "TP1"), ("--pipeline-parallel-size", "PP0")]
)
def test_a_killed_rank_terminates_the_server(model, tmp_path, flag, rank):
    model_directory, log = model("qwen3"), tmp_path / "log"
    with run_small_server(model_directory, flag, "2", log=log) as server:
        assert_greedy_completion(server, model_directory, *create_prompts(40))
        kill_and_wait(server, f"Worker_{rank}")
    assert re.search(rf"Worker proc VllmWorker-{rank[-1]} died unexpectedly", log.read_text())
