"""Decide which values the cache may store and log as plain text. It hashes all others."""

import re
from typing import Any

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|auth|cookie|private|signature"
    r"|(token|key)(?![a-z])|(?<![a-z])(pass|pwd|pin|salt)(?![a-z])",
    re.IGNORECASE,
)
# An identifier such as `torch.bfloat16`, but not a path, a URL or a random string.
_IDENTIFIER = re.compile(r"(?!.*([A-Za-z0-9]{20}|\d{6}))[\w.+-]{0,48}", re.ASCII)
# A short number or a boolean.
_SCALAR = re.compile(r"[-+]?\d{0,5}(\.\d{0,6})?(e-?\d\d?)?|true|false|on|off|yes|no", re.IGNORECASE)
_MAX_LABEL_LENGTH = 80


def is_secret_name(name: str) -> bool:
    """Return whether the `name` of a variable, flag or attribute suggests a secret."""
    return _SECRET_NAME.search(name) is not None


def get_label(name: str, value: Any) -> str | None:
    """Return `value` as text, or None if it or its `name` suggests a secret or a path."""
    if is_secret_name(name) or not _is_plain_value(value):
        return None
    label = value if isinstance(value, str) and value else repr(value)
    return label if len(label) <= _MAX_LABEL_LENGTH else None


def get_env_label(name: str, value: str) -> str | None:
    """Return an environment variable's label. Outside `VLLM_*`, only a scalar has one."""
    return get_label(name, value) if name.startswith("VLLM_") or _SCALAR.fullmatch(value) else None


def get_model_name(model: str) -> str:
    """Return the Hub repository id in `model`, or else the last component of that path or URL."""
    if snapshot := re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/", model):
        return f"{snapshot[1]}/{snapshot[2]}"
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        return model
    # A URL's userinfo and query may be credentials.
    return re.split(r"[/@]", model.partition("?")[0].rstrip("/"))[-1]


def _is_plain_value(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain_value, value))
    if type(value) is str:
        return _IDENTIFIER.fullmatch(value) is not None
    return value is None or type(value) in (bool, int, float)
