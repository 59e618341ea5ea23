"""The Ascend device generations that the plugin supports."""

import re

from vllm_plugin.patches.start_errors import UnsupportedError

# "Ascend910B" without a digit is a first-generation device.
ATLAS_A2, ATLAS_A3 = re.compile(r"Ascend910B\d"), re.compile(r"Ascend910_93")


def check_device_generation(device_name: str) -> None:
    """Raise UnsupportedError unless torch_npu's `device_name` is an Atlas A2 or A3."""
    if not (ATLAS_A2.match(device_name) or ATLAS_A3.match(device_name)):
        product = " (310P, as in the Atlas 300I): use vllm-ascend" if "310P" in device_name else ""
        raise UnsupportedError(
            f"vllm-splice does not support the {device_name}{product}. This plugin needs an Atlas "
            "A2 (Ascend910B1 to B4) or an Atlas A3 (Ascend910_93)."
        )
