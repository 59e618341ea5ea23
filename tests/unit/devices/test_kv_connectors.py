"""A KV connector that the device cannot run is rejected by name, from a config without weights."""

import pytest
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from tests.support.features import MLA_SHAPE, Deployment, create_vllm_config, expect_rejection
from tests.support.marks import cpu_only
from vllm_plugin.devices.kv_connectors import GPU_CONNECTORS, PORTABLE_CONNECTORS


def describe_connector(name, **fields):
    """Return the `kv_transfer_config` of the connector `name`."""
    return {"kv_connector": name, "kv_role": "kv_both", **fields}


def combine_connectors(*names):
    """Return the `kv_transfer_config` of a MultiConnector of `names`."""
    children = {"connectors": list(map(describe_connector, names))}
    return describe_connector("MultiConnector", kv_connector_extra_config=children)


EXAMPLE = describe_connector("ExampleConnector")
REJECTED = {
    "NixlConnector.*GPU": {"kv_transfer_config": describe_connector("NixlConnector")},
    "MooncakeConnectorV1.*vllm-ascend": {
        "kv_transfer_config": describe_connector("MooncakeConnectorV1")
    },
    "LLMDataDistCMgrConnector.*vllm-ascend": {
        "kv_transfer_config": describe_connector(
            "LLMDataDistCMgrConnector", kv_connector_module_path="vllm_ascend.distributed"
        )
    },
    "OffloadingConnector": {
        "kv_transfer_config": combine_connectors("ExampleConnector", "OffloadingConnector")
    },
    "ExampleConnector.*--tensor-parallel-size": {
        "kv_transfer_config": EXAMPLE,
        "tensor_parallel_size": 2,
    },
    "ExampleConnector.*cudagraph_mode": {
        "kv_transfer_config": EXAMPLE,
        "compilation": {"cudagraph_mode": "FULL"},
    },
}


@cpu_only
@pytest.mark.parametrize("error_pattern", REJECTED)
def test_the_error_names_the_connector_and_the_cause(configure, error_pattern):
    with expect_rejection(match=error_pattern):
        configure(**REJECTED[error_pattern])


@cpu_only
def test_a_combination_of_portable_connectors_is_accepted(configure):
    config = configure(kv_transfer_config=combine_connectors(*PORTABLE_CONNECTORS))
    assert config.kv_transfer_config.connector_names() == list(PORTABLE_CONNECTORS)


@cpu_only
@pytest.mark.parametrize(
    ("family", "shape"), [("deepseek_v3", MLA_SHAPE), ("qwen3_next", {}), ("gemma4_text", {})]
)
def test_a_cache_with_another_layout_is_rejected(family, shape, tmp_path):
    deployment = Deployment({"kv_transfer_config": EXAMPLE}, family, shape)
    with expect_rejection("kv_connector_layout"):
        create_vllm_config(deployment, tmp_path)


def test_each_of_vllms_connectors_is_classified():
    classified = "MultiConnector", *GPU_CONNECTORS, *PORTABLE_CONNECTORS
    assert sorted(classified) == sorted(KVConnectorFactory._registry)
