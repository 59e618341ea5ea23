"""Choose the platform. The choice depends on the machine alone, never on what is imported."""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import NamedTuple

from vllm_plugin.devices.npu import install
from vllm_plugin.log import logger
from vllm_plugin.patches import start_errors

SUPPORTED_VLLM = "0.36."
CPU_PLATFORM = "vllm_plugin.devices.cpu.platform.SpliceCpuPlatform"
CUDA_PLATFORM = "vllm_plugin.devices.cuda.platform.SpliceCudaPlatform"
NPU_PLATFORM = "vllm_plugin.devices.npu.platform.SpliceNpuPlatform"
ERROR_PLATFORM = f"{__name__}.ErrorPlatform"
OTHER_HARDWARE = {"rocm": "ROCm", "xpu": "XPU", "tpu": "TPU", "cpu": "its own CPU build"}


class PlatformChoice(NamedTuple):
    """The platform class's qualified name, or None if the plugin is inactive, and the reason."""

    platform: str | None
    message: str


class ErrorPlatform:
    """Raises when vLLM instantiates it, because vLLM swallows the entry point's own exceptions."""

    def __init__(self) -> None:
        start_errors.install_excepthook()
        raise start_errors.UnsupportedError(choose_platform().message) from None


@functools.cache
def choose_platform() -> PlatformChoice:
    """Return this machine's platform, and log a warning once if the plugin stays inactive."""
    choice = _detect_platform()
    if choice.platform is None:
        # vLLM has not configured logging yet, so a lower level would be dropped.
        logger.warning(choice.message)
    return choice


@functools.cache
def log_platform_choice() -> None:
    """Log which platform was chosen and why, once per process."""
    logger.info(choose_platform().message)


def get_inactive_reason() -> str:
    """Return why vLLM has selected a platform that is not the plugin's."""
    from vllm.envs import VLLM_PLUGINS as allowed

    if allowed is not None and "splice" not in allowed:
        return "vllm-splice is off: VLLM_PLUGINS does not name splice."
    if (choice := choose_platform()).platform in (None, ERROR_PLATFORM):
        return choice.message
    return "vLLM did not ask vllm-splice for a platform. Unset VLLM_TARGET_DEVICE."


def probe_other_plugins() -> dict[str, bool]:
    """Return whether each other platform plugin that vLLM would load claims the device."""
    from vllm.envs import VLLM_PLUGINS as allowed

    claims = {}
    for entry in importlib.metadata.entry_points(group="vllm.platform_plugins"):
        if entry.name != "splice" and (allowed is None or entry.name in allowed):
            claims[entry.name] = _run_probe(lambda: entry.load()())  # noqa: B023
    return claims


def _detect_platform() -> PlatformChoice:
    from vllm.platforms import builtin_platform_plugins as builtin

    for name, has_claimed in probe_other_plugins().items():
        if has_claimed:
            message = f"vllm-splice is inactive: the plugin {name!r} claims the device."
            return PlatformChoice(None, message)
    for name, hardware in OTHER_HARDWARE.items():
        if name in builtin and _run_probe(builtin[name]):
            return PlatformChoice(None, f"vllm-splice is inactive: vLLM runs on {hardware} here.")
    if not (version := importlib.metadata.version("vllm")).startswith(SUPPORTED_VLLM):
        return PlatformChoice(
            ERROR_PLATFORM,
            f"vllm-splice supports vLLM {SUPPORTED_VLLM}x, but vLLM {version} is installed. "
            "Install a supported vLLM, or set VLLM_PLUGINS= (empty) to run without plugins.",
        )
    if (reason := install.get_npu_unavailable_reason()) is None:
        return PlatformChoice(NPU_PLATFORM, "vllm-splice uses the NPU: torch_npu sees a device.")
    npu_error = f"found an Ascend NPU, but {reason}" if install.has_device_node() else None
    if _run_probe(builtin["cuda"]):
        reason = npu_error or "found an NVIDIA GPU and no NPU."
        return PlatformChoice(CUDA_PLATFORM, f"vllm-splice uses CUDA: {reason}")
    if npu_error:
        remedy = f"To serve on the CPU instead, set {install.VISIBLE_DEVICES}= (empty)."
        return PlatformChoice(ERROR_PLATFORM, f"vllm-splice {npu_error} {remedy}")
    return PlatformChoice(CPU_PLATFORM, "vllm-splice uses the CPU: found no NPU and no NVIDIA GPU.")


def _run_probe(probe: Callable[[], object]) -> bool:
    """Return whether `probe` claims the device. As in vLLM, an exception counts as False."""
    try:
        return bool(probe())
    except Exception:
        logger.debug("Platform probe %r failed.", probe, exc_info=True)
        return False
