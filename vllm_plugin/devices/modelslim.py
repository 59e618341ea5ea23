"""Detect ModelSlim checkpoints, on every device: one must never load as if it were unquantised."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_plugin.features.modelslim import DESCRIPTION_FILE, METHOD
from vllm_plugin.patches.start_errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# Earlier releases of ModelSlim append the type, as in quant_model_description_w8a8.json.
DESCRIPTION_PATTERN = "quant_model_description*.json"


def detect_checkpoint(model: ModelConfig) -> None:
    """Set `quantization` for a ModelSlim checkpoint. Raise UnsupportedError for a conflict."""
    names, fields = _find_descriptions(model), model.model_arch_config.quantization_config or {}
    is_declared = fields.get("quant_method") == METHOD or "model_quant_type" in fields
    if not (names or is_declared or model.quantization == METHOD):
        return
    if DESCRIPTION_FILE not in names:
        remedy = "Restore that file." if is_declared else "Start without --quantization ascend."
        raise UnsupportedError(
            f"A ModelSlim checkpoint needs {DESCRIPTION_FILE}, which {model.model} lacks. "
            + (f"Rename {names[0]} to that." if names else remedy)
        )
    if model.quantization not in (None, METHOD) or model.quantization_config:
        raise UnsupportedError(
            f"{model.model} is a ModelSlim checkpoint, because it has {DESCRIPTION_FILE}. "
            "Start without --quantization and --quantization-config."
        )
    if (path := Path(model.model, DESCRIPTION_FILE)).is_file():
        _check_syntax(path)
    # Such a section is a copy of the description, or describes the weights before ModelSlim ran.
    model.model_arch_config.quantization_config = None
    for config in model.hf_config, model.hf_text_config:
        vars(config).pop("quantization_config", None)
    from vllm_plugin.devices.npu.modelslim.config import register_config

    register_config()
    model.quantization = METHOD


def _find_descriptions(model: ModelConfig) -> list[str]:
    """Return the names of the model's description files."""
    from vllm.transformers_utils import repo_utils

    if (directory := Path(model.model)).exists():
        return sorted(path.name for path in directory.glob(DESCRIPTION_PATTERN))
    if isinstance(
        repo_utils.try_get_local_file(model.model, DESCRIPTION_FILE, model.revision), Path
    ):
        return [DESCRIPTION_FILE]
    # vLLM has already fetched and cached this list.
    names = repo_utils.list_filtered_repo_files(model.model, [DESCRIPTION_PATTERN], model.revision)
    return [name for name in names if "/" not in name]


def _check_syntax(path: Path) -> None:
    """Raise UnsupportedError unless `path` has a JSON object. vLLM's error would name no file."""
    try:
        description = json.loads(path.read_text())
    except ValueError as error:
        raise UnsupportedError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(description, dict):
        raise UnsupportedError(f"{path} must have a JSON object.")
