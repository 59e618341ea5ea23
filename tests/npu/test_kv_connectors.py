"""The device-independent KV connector tests on the NPU, and the NPU's cache layout."""

import pytest

from tests.engine.test_kv_connectors import *  # noqa: F403
from tests.engine.test_kv_connectors import configure_file_connector, open_connector_engine
from tests.unit.devices.test_kv_connectors import *  # noqa: F403

pytestmark = []  # Here, only the tests with a mark of their own are slow.


@pytest.mark.slow
def test_a_layout_that_the_npu_would_rearrange_is_rejected(model, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "LBHNC")
    connector = configure_file_connector(tmp_path, "kv_both")
    with (
        pytest.raises(ValueError, match=r"ExampleConnector.*VLLM_KV_CACHE_LAYOUT"),
        open_connector_engine(model("qwen3"), connector, enforce_eager=True),
    ):
        pass
