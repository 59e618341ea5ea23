"""Reject a `quantization_config` with a field that no device can use, by the field's name."""

from collections.abc import Callable
from typing import Any

from vllm_plugin.patches.start_errors import UnsupportedError

# A test of a field's value, and the values that pass it.
Constraint = tuple[Callable[[Any], bool], str]


def _is_positive_integer(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_block_size(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return value is None or (is_pair and all(map(_is_positive_integer, value)))


def _allow_names(*names: str) -> Constraint:
    """Return the constraint of an optional string. Its class may be an enum."""
    return lambda x: x is None or str(getattr(x, "value", x)).lower() in names, " or ".join(names)


# vLLM names a positive number of bits that it has no kernel for.
_BITS: Constraint = _is_positive_integer, "a positive integer"
_GROUP_SIZE: Constraint = lambda x: x == -1 or _is_positive_integer(x), "a positive integer or -1"
# By `quant_method`. The compressed-tensors library validates its own fields.
CONSTRAINTS: dict[str, dict[str, Constraint]] = {
    "awq": {
        "bits": _BITS,
        "w_bit": _BITS,
        "group_size": _GROUP_SIZE,
        "q_group_size": _GROUP_SIZE,
        "version": _allow_names("gemm"),
    },
    "gptq": {
        "bits": _BITS,
        "group_size": _GROUP_SIZE,
        "checkpoint_format": _allow_names("gptq", "gptq_v2"),
    },
    "fp8": {"weight_block_size": (_is_block_size, "two positive integers")},
}


def check_quantization_fields(fields: dict[str, Any]) -> None:
    """Raise UnsupportedError for the first of `fields` that violates its constraint."""
    method = str(fields.get("quant_method")).lower()
    for name, (is_valid, expected) in CONSTRAINTS.get(method, {}).items():
        if name in fields and not is_valid(fields[name]):
            raise UnsupportedError(
                f"quantization_config.{name} is {fields[name]!r} in this {method} checkpoint's "
                f"config.json, but must be {expected}."
            )
