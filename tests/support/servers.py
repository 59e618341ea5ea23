"""Run `vllm serve` in subprocesses with logging enabled, and read its metrics and its report."""

import os
import time
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.traffic import save_tokenizer
from vllm_plugin.cli.bench.server import run_server

SERVER_ENV = {
    "VLLM_CONFIGURE_LOGGING": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    "VLLM_LOG_STATS_INTERVAL": "0.5",
    "VLLM_SERVER_DEV_MODE": "1",  # For the compile report.
}
SMALL_ENGINE_FLAGS = [
    "--dtype=float32",
    "--max-model-len=384",
    "--max-num-batched-tokens=256",
    "--max-num-seqs=20",
]


@contextmanager
def run_small_server(directory, *flags, log):
    """Serve the model in `directory` with small limits, and write the output to the file `log`."""
    save_tokenizer(directory)
    flags = [directory, *SMALL_ENGINE_FLAGS, *flags]
    with (
        open(log, "w") as output,
        run_server(flags, env=os.environ | SERVER_ENV, stdout=output, stderr=output) as server,
    ):
        yield server


def get_metric_samples(url, name, suffix="total"):
    """Return the Prometheus samples of the metric `vllm:{name}_{suffix}`."""
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    return [
        sample
        for family in families
        for sample in family.samples
        if sample.name == f"vllm:{name}_{suffix}"
    ]


def get_counter_total(url, name, **labels):
    """Return the sum of the samples of the counter `name` that have `labels`."""
    return sum(
        sample.value
        for sample in get_metric_samples(url, name)
        if sample.labels.items() >= labels.items()
    )


def wait_until(condition, timeout=30):
    """Poll `condition` until it is true. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout=} s."
        time.sleep(0.1)


def fetch_compile_report(url):
    """Return the compile report of the server's first rank."""
    response = httpx.post(f"{url}/collective_rpc", json={"method": "compile_report"})
    return response.json()["results"][0]
