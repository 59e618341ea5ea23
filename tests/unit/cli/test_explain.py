"""`explain --url` with bad input and bad responses. tests/engine runs it on a real server."""

import json
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.html_pages import INJECTION_PAYLOAD, ParsedPage
from vllm_plugin.cli.report_client import normalize_url
from vllm_plugin.report import ChoiceReport, RangeReport, Report

API_KEY = "secret-key-1234"


def build_response(text="name", code_path="piece.py"):
    """Return a valid response, with `text` wherever a string can be."""
    report, calls = Report(text, "splice"), [{"op": text, "reads": []}]
    report.ranges[text] = [
        RangeReport(
            start=1,
            end=8,
            model=text,
            matches={text: 1},
            declined={text: text},
            layer={"before": calls, "after": calls},
            code=[code_path],
        )
    ]
    timings = [
        {"case": text, "plugin_us": 3.0, "vendor_us": 2.0},
        {"case": "batch 8", "plugin_us": 1.0, "vendor_us": 2.0},
    ]
    report.kernel_selection.mode = "measured"
    report.choices[text] = [
        ChoiceReport(text, text, text, 1, 1, text, "plugin", None, timings[1:], [16]),
        ChoiceReport(text, text, text, 2, 8, text, "vendor", text, timings, None),
        ChoiceReport(text, text, text, 9, 16, text, "vendor", text, [], None),
    ]
    report.steps.self_check_error = text
    report.mark_ready()
    report.record_fallback_steps(text, num_steps=1)
    return {"model": text, "architectures": [text], "dtype": text, "reports": [report.as_dict()]}


@pytest.fixture
def server(monkeypatch):
    """Yield a loopback server that sends `status`, `headers` and `body`, and logs `requests`."""
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)
    state = SimpleNamespace(status=200, headers={}, body=build_response(), requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append((self.path, self.headers["Authorization"]))
            self.send_response_only(state.status)
            for name, value in state.headers.items():
                self.send_header(name, value)
            self.end_headers()
            body = state.body
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{http_server.server_port}"
        yield state
        http_server.shutdown()


@pytest.fixture
def closed_url():
    """Yield the URL of a reserved loopback port on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("localhost:9000", "http://localhost:9000"),
        ("gpu-1", "http://gpu-1:8000"),
        (" http://gpu-1:9000/ ", "http://gpu-1:9000"),
        ("gpu-1:9000/v1/", "http://gpu-1:9000"),
        ("[::1]:9000/v1/chat/completions?a=b#c", "http://[::1]:9000"),
        ("HTTPS://gateway/v1/llm/v1", "https://gateway/v1/llm"),
        ("https://v1/v10", "https://v1/v10"),
    ],
)
def test_url_is_normalized(text, expected):
    assert normalize_url(text) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--url", ""], "HOST:PORT"),
        (["--url", "file:///report.json"], "HOST:PORT"),
        (["--url", f"127.0.0.1:port?key={API_KEY}"], "HOST:PORT"),
        (["--url", f"user:{API_KEY}@ADDRESS"], "VLLM_API_KEY"),
        (["--url", "ADDRESS", "--api-key", f"{API_KEY}\nHeader: 1"], "ASCII"),
        (["--url", "ADDRESS", "--api_key", API_KEY], "MODEL"),
    ],
)
def test_bad_input_is_rejected_before_any_request(splice, server, arguments, expected):
    address = server.url.removeprefix("http://")
    result = splice("explain", *(each.replace("ADDRESS", address) for each in arguments))
    assert (result.status, server.requests) == (2, [])
    assert expected in result.errors and API_KEY not in result.errors


def test_an_unreachable_server_is_an_error_that_names_its_url(splice, closed_url):
    result = splice("explain", "--url", closed_url, "--json")
    assert result.status == 2
    assert closed_url in result.data["error"]


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (404, {"detail": "Not Found"}, "/v1/splice/report (HTTP 404)"),
        (500, {"error": {"message": f"a\n\x1b[2J {API_KEY}"}}, "HTTP 500: a \\x1b[2J ***"),
        (502, b"\xff" * 10_000, "HTTP 502"),
        (200, b"<html>", "JSON"),
        (200, b"[" * 1_000_000, "JSON"),
        (200, {"reports": []}, "IndexError"),
        (200, None, "AttributeError"),
    ],
    ids=["no plugin", "error", "long error", "page", "nested", "empty", "null"],
)
def test_a_bad_response_is_one_short_line(splice, server, status, body, expected):
    server.status, server.body = status, body
    result = splice("explain", "--url", server.url)
    assert (result.status, result.errors.count("\n")) == (2, 1)
    assert expected in result.errors and len(result.errors) < 500


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_not_followed(splice, server, status):
    server.status, server.headers = status, {"Location": f"{server.url}/other?key={API_KEY}"}
    result = splice("explain", "--url", server.url)
    assert server.requests == [("/v1/splice/report", f"Bearer {API_KEY}")]
    assert result.status == 2
    assert f"{server.url}/other?key=***" in result.errors


def test_a_local_server_is_reached_without_the_proxy(splice, server, closed_url, monkeypatch):
    monkeypatch.setenv("http_proxy", closed_url)
    monkeypatch.setenv("no_proxy", "")
    assert splice("explain", "--url", server.url, "--api-key", "option").status == 0
    assert server.requests == [("/v1/splice/report", "Bearer option")]


def test_each_kernel_choice_is_shown_with_its_worst_case(splice, server, tmp_path):
    text = splice("explain", "--url", server.url, "--html", tmp_path / "page.html").text
    rows = [re.split("  +", line) for line in text.splitlines() if re.match(r"name +\d", line)]
    assert [(row[1], *row[4:]) for row in rows[:3]] == [
        ("1", "plugin, tuned", "1.0 / 2.0 (batch 8)"),
        ("2-8", "name", "3.0 / 2.0 (name)"),
        ("9-16", "name", "not timed"),
    ]
    assert "1 of 3 choices" in text and "vllm-splice tune" in text
    assert "3.0 / 2.0 (name)" in ParsedPage((tmp_path / "page.html").read_text()).text


def test_server_data_is_escaped(splice, server, tmp_path):
    server.body = build_response(INJECTION_PAYLOAD + "\ud800") | {
        "code": {"piece.py": INJECTION_PAYLOAD}
    }
    result = splice("explain", "--url", server.url, "--html", tmp_path / "page.html")
    assert result.status == 0
    assert "<script>" in result.text and "\x1b" not in result.text
    page = ParsedPage((tmp_path / "page.html").read_text())
    assert INJECTION_PAYLOAD in page.text
    assert not {"script", "img"} & set(page.tags)
    assert "\x1b" not in splice("explain", "--url", server.url, "--json").text


def test_a_path_in_the_report_is_not_read_locally(splice, server, tmp_path):
    (private := tmp_path / "private.py").write_text("local contents")
    server.body = build_response(code_path=str(private))
    assert splice("explain", "--url", server.url, "--html", tmp_path / "page.html").status == 0
    assert "local contents" not in (tmp_path / "page.html").read_text()


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    data=st.data(),
    value=st.sampled_from([None, -1, 1e400, INJECTION_PAYLOAD, [], [[]], {}, {"a": 1}]),
)
def test_any_malformed_value_gives_a_report_or_an_error(splice, server, tmp_path, data, value):
    server.body = build_response()
    parent = server.body["reports"][0]
    parent = data.draw(st.sampled_from([server.body, parent, parent["ranges"][0]]))
    parent[data.draw(st.sampled_from(sorted(parent)))] = value
    result = splice("explain", "--url", server.url, "--html", tmp_path / "page.html")
    assert result.status in (0, 2)
    assert "\x1b" not in result.text + result.errors
    if result.status == 0:
        assert "script" not in ParsedPage((tmp_path / "page.html").read_text()).tags


def test_the_client_needs_neither_vllm_nor_torch(server):
    script = "import sys; sys.modules.update(vllm=None, torch=None); "
    script += "from vllm_plugin.cli.__main__ import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "explain", "--url", server.url]
    text = subprocess.check_output(command, text=True)
    assert "Matched: 1 name" in text and "self-check: name" in text
