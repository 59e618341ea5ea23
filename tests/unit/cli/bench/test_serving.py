"""`ServerEngine` drives the client of `vllm bench` correctly, against a fake server."""

import json
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vllm_plugin.cli.bench import measure, metrics
from vllm_plugin.cli.bench.serving import ServerEngine
from vllm_plugin.cli.bench.workload import Measure, Workload

WORKLOAD = Workload((), "any", "float32", 64, "cpu", measure=[Measure.ARRIVALS], interface="serve")
WORKLOAD = replace(WORKLOAD, prompt_tokens=4, new_tokens=4, requests=10, rate=500)
MAX_TOKENS = 2 * WORKLOAD.new_tokens


@pytest.fixture
def bodies():
    """Return the list to which the fake server appends each request's body."""
    return []


@pytest.fixture
def engine(bodies, monkeypatch):
    """Yield a client of a server that streams up to `MAX_TOKENS`. The proxy is a closed port."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            num_tokens = min(body["max_tokens"], MAX_TOKENS)
            chunks = [{"choices": [{"text": ""}]}] * num_tokens
            self.send_response_only(200 if self.headers["Authorization"] == "Bearer key" else 401)
            self.end_headers()
            for chunk in *chunks, {"usage": {"completion_tokens": num_tokens}}:
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    with socket.socket() as closed, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("OPENAI_API_KEY", "another key")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1/completions"
        yield ServerEngine(url, {"Authorization": "Bearer key"}, WORKLOAD.sampling)
        server.shutdown()


def test_poisson_load_is_repeatable_and_gives_all_percentiles(engine, bodies):
    results, _ = (measure.collect_metrics(engine, WORKLOAD) for _ in range(2))
    kinds = metrics.TTFT_PERCENTILE, metrics.ITL_PERCENTILE, metrics.TPOT_PERCENTILE
    assert list(results) == [kind.bind(percentile) for kind in kinds for percentile in (50, 99)]
    assert min(results.values()) > 0
    assert len(bodies) == 2 * WORKLOAD.requests
    assert sorted(map(str, bodies[:10])) == sorted(map(str, bodies[10:]))
    assert {(b["temperature"], b["repetition_penalty"]) for b in bodies} == {(0, None)}


def test_truncated_response_is_an_error(engine):
    with pytest.raises(RuntimeError, match=f"output_tokens={MAX_TOKENS}"):
        engine.generate([[1]], MAX_TOKENS + 1)


def test_rejected_request_is_an_error(engine):
    with pytest.raises(RuntimeError, match="Unauthorized"):
        replace(engine, headers={}).generate([[1]], 1)
