"""Translate a deployment's vllm-ascend settings, as `migration_table.py` declares."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from vllm_plugin.config import parsing
from vllm_plugin.devices.npu.migration_table import (
    OTHER_VARIABLES,
    TABLE,
    VARIABLE_PREFIX,
    Entry,
    Ignored,
    Mapped,
)
from vllm_plugin.log import logger
from vllm_plugin.patches.start_errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_ENTRIES = {name: entry for entry in TABLE for name in entry.names}
_BOOLEAN = TypeAdapter[bool | int](bool | int)


def translate_settings(config: VllmConfig) -> None:
    """Replace vllm-ascend's keys in `config.additional_config` with their equivalents.

    A key overrides its environment variable, and the user's `splice` section overrides both.

    Raises:
        UnsupportedError: With a line for each setting that must be removed.
    """
    additional = config.additional_config
    if not isinstance(additional, dict):
        return
    keys = [key for key in additional if _find_entry(_normalize_key(key))]
    variables = {name: value.strip() for name, value in sorted(os.environ.items())}
    given = [(name, x) for name, x in variables.items() if name.startswith(VARIABLE_PREFIX) and x]
    given += _iter_leaves({key: additional[key] for key in keys})

    errors, mapped, ignored = _list_class_errors(config), {}, defaultdict(list)
    for name, value in given:
        entry = _find_entry(name)
        if isinstance(entry, Mapped):
            if (is_on := _parse_boolean(value)) is None:
                raise ValueError(f"vllm-ascend's {name} is {value!r}. Set it to true or false.")
            mapped[entry] = name if is_on == entry.value else None
        elif isinstance(entry, Ignored):
            ignored[entry.reason].append(name)
        elif entry and value and _parse_boolean(value) is not False:
            errors.append(f"Remove vllm-ascend's {name} from --additional-config. {entry.reason}")
    if errors:
        raise UnsupportedError("\n".join(errors))
    for reason, names in ignored.items():
        logger.warning("Ignoring vllm-ascend's %s. %s", ", ".join(names), reason)

    section = parsing.get_section(config)
    for entry, source in mapped.items():
        if source:
            logger.info("Reading vllm-ascend's %s as %s.", source, json.dumps(entry.settings))
            section = _merge_settings(entry.settings, section)
    # A new dict, because the caller may pass its own to another engine.
    remaining = {key: value for key, value in additional.items() if key not in keys}
    config.additional_config = remaining | ({"splice": section} if section else {})


def _merge_settings(defaults: Mapping[str, Any], section: dict[str, Any]) -> dict[str, Any]:
    """Return `section` with the `defaults` that it lacks, and with the disabled rules of both."""
    merged = {**defaults, **section}
    if rule_names := defaults.get("disabled_rules"):
        disabled = parsing.parse_rule_names(section.get("disabled_rules"))
        merged["disabled_rules"] = sorted(disabled.union(rule_names))
    return merged


def _list_class_errors(config: VllmConfig) -> list[str]:
    """Return an error for each flag that names a class of vllm-ascend."""
    classes = {
        "--worker-cls": config.parallel_config.worker_cls,
        "--worker-extension-cls": config.parallel_config.worker_extension_cls,
        "--scheduler-cls": config.scheduler_config.scheduler_cls,
    }
    return [
        f"Start without {flag}: {name} is part of vllm-ascend."
        for flag, name in classes.items()
        if str(name).startswith("vllm_ascend.")
    ]


def _normalize_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _iter_leaves(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each setting in `section`, except null ones."""
    for key, value in section.items():
        name = prefix + _normalize_key(key)
        if isinstance(value, Mapping):
            yield from _iter_leaves(value, f"{name}.")
        elif value is not None:
            yield name, value


def _find_entry(name: str) -> Entry | None:
    """Return the entry of `name`, or else that of its innermost section that has one."""
    if name.startswith(VARIABLE_PREFIX):
        return _ENTRIES.get(name, _ENTRIES[OTHER_VARIABLES])
    return _ENTRIES.get(name) or (_find_entry(name.rpartition(".")[0]) if name else None)


def _parse_boolean(value: object) -> bool | None:
    """Return the boolean that `value` spells, such as 2, "0" or "True", or else None."""
    try:
        return bool(_BOOLEAN.validate_python(value.strip() if isinstance(value, str) else value))
    except ValidationError:
        return None
