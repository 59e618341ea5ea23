"""The vllm-splice plugin.

vLLM imports this package while it selects a platform, so it imports neither vLLM nor torch.
"""


def platform_plugin() -> str | None:
    """Return the platform class's name, or None to stay inactive. This is vLLM's entry point."""
    from vllm_plugin.devices.detect import choose_platform

    return choose_platform().platform
