"""Without a GPU, these tests launch their Triton kernels in the interpreter."""

import pytest


@pytest.fixture(autouse=True, scope="module")
def _use_interpreter(interpreted):
    """Request `interpreted` for every module of this directory."""
