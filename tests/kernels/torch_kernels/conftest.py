"""Fixtures of the torch kernels' tests."""

import pytest


@pytest.fixture(autouse=True, scope="module")
def _skip_redundant_work():
    """Shorten the launches of vLLM's kernels in the interpreter."""
    from tests.support.interpreter_speed import skip_redundant_work

    with skip_redundant_work():
        yield


@pytest.fixture(autouse=True)
def disable_pinned_memory(monkeypatch):
    """Keep vLLM's buffers in pageable memory. Without a platform it assumes pinned memory."""
    monkeypatch.setattr("vllm.platforms.current_platform.device_type", "cpu")
    monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False)
    for capability in ("is_pin_memory_available", "is_uva_available"):
        monkeypatch.setattr(f"vllm.v1.worker.gpu.buffer_utils.{capability}", lambda: False)
