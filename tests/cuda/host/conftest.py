"""Fixtures of the CUDA tests that compile for a GPU without needing one."""

import pytest


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Yield a fake Hopper GPU with an empty cache, and restore Triton's cache settings after."""
    from triton import knobs

    from tests.support.fake_gpu import FakeGpuDriver

    monkeypatch.delenv("VLLM_TRITON_JIT_WARMUP_NUM_THREADS", raising=False)
    with knobs.cache.scope():
        del knobs.cache.manager_class
        monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
        knobs.cache.home_dir = str(tmp_path / "home")
        yield FakeGpuDriver().install(monkeypatch)
