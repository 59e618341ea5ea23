"""The environment of every test process."""

import os
import tempfile

import pytest
from hypothesis import settings

# Set before vLLM is imported. Engines run in the test's process, where tests can look inside.
_cache = tempfile.TemporaryDirectory(prefix="vllm-splice-tests-")
os.environ.setdefault("VLLM_CACHE_ROOT", _cache.name)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(
    VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0"
)

# Ranks and Ray's nodes talk over loopback alone.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"
)

# vLLM's float32 attention on CUDA is a Triton kernel, whose products default to 10 bits.
os.environ["TRITON_F32_DEFAULT"] = "ieee"
# httpcore2 passes this timeout to epoll, which raises OverflowError above 2**31 milliseconds.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86400))
# Leaves logging to pytest.
os.environ["VLLM_CONFIGURE_LOGGING"] = "0"

pytest_plugins = ["tests.support.fixtures", "tests.support.heap", "tests.support.suites"]

pytest.register_assert_rewrite("tests.support.engines")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
