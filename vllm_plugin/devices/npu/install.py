"""Check whether torch_npu is installed and can open a device, and which driver it finds."""

import glob
import importlib.util
import os
import sys
from itertools import takewhile

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
# The driver's device nodes. A container lists the host's PCI devices even when it is given none.
DEVICE_NODES = "/dev/davinci[0-9]*"
SUPPORTED_TORCH_NPU = "2.14."
# The first HDK release whose graphs do not each hold one of about 2000 streams.
UNLIMITED_DRIVER = "25.5.1"
CANN_REMEDY = (
    "Install CANN 9.1 or later, both the toolkit and the device's operator package "
    "(Ascend-cann-910b-ops for an Atlas A2, Ascend-cann-A3-ops for an A3), and run "
    "`source /usr/local/Ascend/cann/set_env.sh` before starting vLLM."
)
_REMEDY = (
    "In an environment of its own, install PyTorch's CPU build and torch_npu with "
    "pip install '.[npu]' --extra-index-url https://download.pytorch.org/whl/cpu, "
    "as docs/ascend.md describes."
)


def has_device_node() -> bool:
    """Return whether an NPU is present and visible. A user hides them all to select the CPU."""
    return bool(glob.glob(DEVICE_NODES)) and os.environ.get(VISIBLE_DEVICES) != ""


def get_driver_version() -> str:
    """Return the HDK driver's version, such as 25.5.1 or 25.3.rc1, or "" if it is unknown."""
    from torch_npu.npu.utils import get_cann_version

    return get_cann_version("DRIVER")


def has_stream_limit() -> bool:
    """Return whether the driver may be older than `UNLIMITED_DRIVER`."""

    def parse_version(version: str) -> list[int]:
        # 25.5.rc1 becomes [25, 5], and so precedes 25.5.0.
        return list(map(int, takewhile(str.isdecimal, version.split("."))))

    return parse_version(get_driver_version()) < parse_version(UNLIMITED_DRIVER)


def get_npu_unavailable_reason() -> str | None:
    """Return why torch_npu cannot open a device, with the remedy, or None if it can."""
    import torch

    if os.environ.get(VISIBLE_DEVICES) == "":
        return f"{VISIBLE_DEVICES}='' hides all NPUs. Unset it or list device ids."
    if importlib.util.find_spec("torch_npu") is None:
        return f"torch_npu is not installed. {_REMEDY}"
    # Importing torch_npu with a CUDA build of PyTorch would abort the process.
    if torch.version.cuda and "torch_npu" not in sys.modules:
        return f"torch_npu cannot load beside a CUDA build of PyTorch. {_REMEDY}"
    try:
        torch_npu = importlib.import_module("torch_npu")
        is_available = torch_npu.npu.is_available()
    except Exception as error:
        return f"torch_npu fails to load ({error}). {CANN_REMEDY}"
    if not torch_npu.__version__.startswith(SUPPORTED_TORCH_NPU):
        return f"torch_npu is {torch_npu.__version__}, not {SUPPORTED_TORCH_NPU}x. {_REMEDY}"
    if not is_available:
        return (
            "torch_npu sees no device. Check that `npu-smi info` lists the NPU, that this user "
            f"may open /dev/davinci*, and that {VISIBLE_DEVICES} is unset or names it."
        )
    return None
