"""The components of cache keys: versions, torch's global state and vLLM's settings."""

import functools
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
import vllm
from vllm.config import VllmConfig

import vllm_plugin.patches
from vllm_plugin.compiler.cache.redaction import get_label

# From the name of each factor to a JSON scalar. A string that starts with # is a hash.
Key = dict[str, Any]

_HF_CONFIGS = ("model.hf_config", "model.hf_text_config")
# Factors of vLLM's own cache key that cannot change a trace.
_IGNORED_FACTORS = (
    # The checkpoint's location. Its config, its code and its weight shapes are checked instead.
    {"model.model", "model.model_weights", "model.revision", "model.code_revision"}
    | {f"{config}._name_or_path" for config in _HF_CONFIGS}
    # Versions, which `get_versions` covers.
    | {"version", *(f"{config}.transformers_version" for config in _HF_CONFIGS)}
    # Sampling defaults and limits.
    | {"model.generation_config", "model.override_generation_config", "model.max_logprobs"}
    # These select what is compiled from a trace.
    | {"compilation.compile_sizes", "compilation.compile_ranges_endpoints", "additional.splice"}
)


def hash_data(data: str | bytes) -> str:
    """Return the first 24 hexadecimal digits of the SHA-256 of `data`."""
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:24]


def hash_json(data: Any) -> str:
    """Return a hash of JSON `data` that does not depend on the order of dict keys."""
    return hash_data(json.dumps(data, sort_keys=True))


def hash_plugin_source() -> str:
    """Return a hash of the plugin's Python files, which may change under one version number."""
    # In a checkout `patches` is a symbolic link, which `rglob` does not follow.
    files = {
        f"{package.__name__.replace('.', '/')}/{path.relative_to(directory)}": path
        for package in (vllm_plugin, vllm_plugin.patches)
        for directory in map(Path, package.__path__)
        for path in directory.rglob("*.py")
    }
    return hash_json({name: hash_data(path.read_bytes()) for name, path in files.items()})


@functools.cache
def get_versions() -> Key:
    """Return the versions that are in every key. The plugin's includes its source hash."""
    return {
        "vllm-splice": f"{importlib.metadata.version('vllm-splice')}+{hash_plugin_source()[:12]}",
        "vllm": vllm.__version__,
        "transformers": transformers.__version__,
        "torch": str(torch.__version__),
        "python": ".".join(platform.python_version_tuple()[:2]),
    }


def get_torch_state() -> Key:
    """Return the current values of the global torch state that affects a trace."""
    devices = "cpu", *filter(None, [getattr(torch.accelerator.current_accelerator(), "type", None)])
    autocast_devices = filter(torch.is_autocast_enabled, devices)
    autocast = [f"{device} {torch.get_autocast_dtype(device)}" for device in autocast_devices]
    modes = torch.overrides._get_current_function_mode_stack()
    return {
        "default dtype": str(torch.get_default_dtype()),
        "default device": torch.get_default_device().type,
        "grad mode": torch.is_grad_enabled(),
        "inference mode": torch.is_inference_mode_enabled(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "autocast": ", ".join(autocast) or "off",
        "torch function modes": " ".join(type(mode).__name__ for mode in modes) or "none",
    }


def get_config_factors(config: VllmConfig) -> Key:
    """Return the rank and the settings that affect a trace. Paths and secrets are hashed."""
    factors = dict(_flatten_factors("", config.compile_factors()))
    return {**factors, "rank": config.parallel_config.rank}


def _flatten_factors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the JSON scalar of each leaf of `value`."""
    if name in _IGNORED_FACTORS:
        return
    if name in _HF_CONFIGS and isinstance(value, str):
        value = json.loads(value)
    if isinstance(value, Mapping):
        for field, item in value.items():
            yield from _flatten_factors(f"{name}.{field}".lstrip("."), item)
    elif value is None or type(value) in (bool, int, float):
        yield name, value
    else:
        is_free_form = name.startswith("additional.") or "extra_config" in name  # May be a secret.
        label = None if is_free_form else get_label(name, value)
        yield name, label or "#" + hash_data(repr(value))
