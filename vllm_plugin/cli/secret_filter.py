"""Remove the secrets of the environment and the command line from a report that will be shared."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from vllm_plugin.compiler.cache.redaction import is_secret_name

# A shorter value, such as "1" or "true", also occurs in unrelated text.
MIN_SECRET_LENGTH = 6
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")


def remove_secrets[T](data: T, flags: Sequence[str]) -> T:
    """Return JSON `data` with the name of each secret variable or flag in place of its value.

    The home directory and the credentials in URLs are replaced too.
    """
    named = [(f"${name}", value) for name, value in os.environ.items()]
    named += _iter_flag_values(flags)
    names = {
        value.strip(): name
        for name, value in named
        if (is_secret_name(name) or name == "$HOME") and len(value.strip()) >= MIN_SECRET_LENGTH
    }

    def filter_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: filter_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(filter_value, value))
        if not isinstance(value, str):
            return value
        for secret in sorted(names, key=len, reverse=True):  # One may contain another.
            value = value.replace(secret, names[secret])
        return _URL_CREDENTIALS.sub("", value)

    return filter_value(data)


def _iter_flag_values(flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each value in `flags` with the flag that it follows, as in `<--api-key>`."""
    for index, flag in enumerate(flags):
        if flag.startswith("-"):
            name, _, value = flag.partition("=")
            following = takewhile(lambda text: not text.startswith("--"), flags[index + 1 :])
            yield from ((f"<{name}>", text) for text in (value, *following))
