"""Parse and validate the plugin's part of `--additional-config`."""

import dataclasses
import re
from typing import Any

from pydantic import TypeAdapter, ValidationError
from vllm.config import VllmConfig

from vllm_plugin.config import UserSettings
from vllm_plugin.log import logger

SETTING_NAMES = [field.name for field in dataclasses.fields(UserSettings)]
# The keys of additional_config that vLLM sets from its own options.
VLLM_KEYS = "decode_backend", "gdn_prefill_backend", "kda_decode_backend", "kda_prefill_backend"


def parse_user_settings(config: VllmConfig) -> UserSettings:
    """Return the validated `splice` section, or raise a ValueError that names the invalid key."""
    section = get_section(config)
    if unknown := [key for key in section if key not in SETTING_NAMES]:
        raise ValueError(
            f"Unknown keys in additional_config.splice: {unknown}. Known: {SETTING_NAMES}."
        )
    section["disabled_rules"] = parse_rule_names(section.get("disabled_rules"))
    try:
        return TypeAdapter(UserSettings).validate_python(section)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(
            f"splice.{problem['loc'][0]} is {problem['input']!r}. {problem['msg']}."
        ) from None


def get_section(config: VllmConfig) -> dict[str, Any]:
    """Return a copy of the `splice` section, with underscores for hyphens as in vLLM's options."""
    additional = config.additional_config
    section = additional.get("splice") if isinstance(additional, dict) else None
    if section is None:  # Also an empty section in YAML.
        return {}
    if not isinstance(section, dict):
        raise ValueError(f"additional_config.splice must be an object, not {section!r}.")
    return {str(key).replace("-", "_"): value for key, value in section.items()}


def check_top_level_keys(additional_config: dict[str, Any]) -> None:
    """Raise ValueError for a misplaced key of this plugin's, and log any other."""
    other_keys = [key for key in additional_config if key not in ("splice", *VLLM_KEYS)]
    for key in other_keys:
        name = str(key).strip().lower().replace("-", "_")
        if name in SETTING_NAMES or "splice" in re.split("[._]", name):
            setting = next(filter(name.endswith, SETTING_NAMES), "KEY")
            raise ValueError(
                f"additional_config has the key {key!r}, which nothing reads. The settings of "
                f'vllm-splice go in the section "splice": {{"splice": {{"{setting}": VALUE}}}}.'
            )
    if other_keys:
        logger.warning(
            "vllm-splice does not read the keys %s of additional_config. They have an effect only "
            "if the model's code or another plugin reads them.",
            other_keys,
        )


def parse_rule_names(value: object) -> frozenset[str]:
    """Return the names in a `value` of `disabled_rules`. An unknown one is a ValueError."""
    if value is None:
        return frozenset()
    if isinstance(value, str):  # A dotted command-line key gives a string.
        value = value.replace(",", " ").split()
    if not isinstance(value, list | tuple | set | frozenset):
        raise ValueError(f"splice.disabled_rules must be a list of rule names, not {value!r}.")
    names = [str(name).strip() for name in value]
    if names:
        from vllm_plugin.fusion.rule_registry import load_rules

        known = [rule.name for rule in load_rules()]
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"Unknown rules in splice.disabled_rules: {unknown}. Known: {known}.")
    return frozenset(names)
