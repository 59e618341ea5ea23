"""Fetch the compile report from a running server. It uses only the standard library."""

import http.client
import ipaddress
import json
import re
from contextlib import suppress
from typing import Any
from urllib.error import URLError
from urllib.parse import urlsplit
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, UnknownHandler

from vllm_plugin.cli.output import CommandError
from vllm_plugin.patches.report_route import REPORT_ROUTE

DEFAULT_PORT = 8000  # That of `vllm serve`.
TIMEOUT_SECONDS = 30
MAX_RESPONSE_BYTES = 64 << 20
MAX_DETAIL_CHARS = 300


def normalize_url(text: str) -> str:
    """Return the server's root URL for `host`, `host:port`, or a URL with or without `/v1...`."""
    text = text.strip()
    if "@" in text:
        raise CommandError("--url must not contain credentials. Use --api-key or VLLM_API_KEY.")
    # The message leaves `text` out, because its query may hold a key.
    invalid = CommandError("--url must be HOST:PORT or an http(s) URL, such as localhost:8000.")
    has_scheme = "://" in text
    try:
        parts = urlsplit(text if has_scheme else f"http://{text}")
        port = parts.port
    except ValueError:
        raise invalid from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise invalid
    address = parts.netloc.removesuffix(":")
    if port is None and not has_scheme:
        address += f":{DEFAULT_PORT}"
    # What precedes the last /v1 is a reverse proxy's prefix, or the server's --root-path.
    prefix = re.sub(r"^(.*)/v1(/.*)?$", r"\1", parts.path).rstrip("/")
    return f"{parts.scheme}://{address}{prefix}"


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost"


def fetch_report(url: str, api_key: str, with_code: bool) -> Any:
    """Return the parsed response of the report route under the root `url`. It is not validated."""
    if not (api_key.isascii() and api_key.isprintable()):
        raise CommandError("The API key contains a character that is not printable ASCII.")

    def clean_text(server_text: object) -> str:
        """Return `server_text` as one short line, without the key if the server echoed it."""
        text = str(server_text).replace(api_key, "***") if api_key else str(server_text)
        return " ".join(text.split())[:MAX_DETAIL_CHARS]

    route = REPORT_ROUTE + ("?code=true" if with_code else "")
    # Without urllib's redirect handler, which would send the API key to the new location.
    opener, proxy_handler = OpenerDirector(), ProxyHandler({} if _is_loopback(url) else None)
    for handler in proxy_handler, HTTPHandler(), HTTPSHandler(), UnknownHandler():
        opener.add_handler(handler)
    opener.addheaders += [("Authorization", f"Bearer {api_key}")] if api_key else []
    try:
        with opener.open(url + route, timeout=TIMEOUT_SECONDS) as response:
            body = response.read(MAX_RESPONSE_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = clean_text(error.reason if isinstance(error, URLError) else error)
        raise CommandError(f"Cannot reach a server at {url}: {reason}") from None

    status = response.status
    if status in (401, 403):
        problem = "rejected the API key" if api_key else "requires an API key"
        raise CommandError(f"{url} {problem} (HTTP {status}). Set VLLM_API_KEY or --api-key.")
    if status == 404:
        raise CommandError(
            f"{url} has no {REPORT_ROUTE} (HTTP 404): it does not run vllm-splice, "
            "or runs an older version or vLLM's Rust frontend."
        )
    if 300 <= status < 400:
        raise CommandError(
            f"{url} redirects to {clean_text(response.headers['Location'])} (HTTP {status}). "
            "Redirects are not followed: if you trust that address, pass it as --url."
        )
    if status != 200:
        raise CommandError(f"{url} returned HTTP {status}: {clean_text(_get_error_message(body))}")
    if len(body) > MAX_RESPONSE_BYTES:
        raise CommandError(f"The response of {url} exceeds {MAX_RESPONSE_BYTES} bytes.")
    with suppress(ValueError, RecursionError):
        return json.loads(body)
    raise CommandError(f"The response of {url} is not JSON.")


def _get_error_message(body: bytes) -> object:
    """Return the message of an error in vLLM's format, or else all of `body`."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return json.loads(body)["error"]["message"]
    return body.decode(errors="replace")
