"""Build each deployment's config on vLLM's real CUDA platform, and print all of them as JSON.

It needs a process of its own.
"""

import dataclasses
import io
import json
import logging
import re
import sys
from pathlib import Path
from unittest.mock import patch

from tests.support.fake_nvml import install_fake_nvml

scratch_directory = Path(sys.argv[1])
install_fake_nvml(scratch_directory)

from vllm.platforms import current_platform  # noqa: E402

from tests.support.features import DEPLOYMENTS, Deployment, create_vllm_config  # noqa: E402


def flatten_fields(value, prefix=""):
    """Return the repr of each leaf of a nested dataclass, by its dotted path."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return {prefix: re.sub(r"0x\w+", "", repr(value))}
    parts = (
        flatten_fields(getattr(value, f.name, None), f"{prefix}.{f.name}")
        for f in dataclasses.fields(value)
    )
    return {name.lstrip("."): text for part in parts for name, text in part.items()}


deployments = DEPLOYMENTS | {"sleep mode": Deployment({"enable_sleep_mode": True})}
log, results = logging.getLogger("vllm"), {}
log.setLevel(logging.INFO)
with (
    patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()),
    patch.object(type(current_platform), "device_count", lambda *_: 8),
):
    for index, (name, deployment) in enumerate(deployments.items()):
        log.handlers = [logging.StreamHandler(text := io.StringIO())]
        settings = flatten_fields(create_vllm_config(deployment, scratch_directory / str(index)))
        results[name] = {
            "settings": settings,
            "log": [x for x in text.getvalue().splitlines() if "falls back to" in x],
        }
print(json.dumps(results))
