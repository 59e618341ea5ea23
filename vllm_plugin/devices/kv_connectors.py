"""Reject the KV connectors that cannot run on a device without Triton.

vLLM imports a connector's module while it builds its config, and may fail there without naming the
connector. So this check precedes that of the feature table.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from vllm_plugin.patches.start_errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

FILE_CONNECTOR = "ExampleConnector"
# vLLM's connectors that access the cache only through torch ops.
PORTABLE_CONNECTORS = FILE_CONNECTOR, "DecodeBenchConnector", "PrefillBenchConnector"
# The rest of vLLM's connectors, other than MultiConnector.
GPU_CONNECTORS = (
    "ExampleHiddenStatesConnector",
    "FlexKVConnectorV1",
    "HF3FSKVConnector",
    "HiSparseConnector",
    "LMCacheConnectorV1",
    "LMCacheMPConnector",
    "MooncakeConnector",
    "MooncakePullConnector",
    "MooncakeStoreConnector",
    "MoRIIOConnector",
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    "UMBPStoreConnector",
)


def check_kv_connectors(config: VllmConfig, device_name: str) -> None:
    """Raise UnsupportedError with the name of the first connector that cannot serve `config`."""
    if config.kv_transfer_config is None:
        return
    for name, module_path in _iter_connectors(vars(config.kv_transfer_config)):
        if reason := _get_unsupported_reason(config, name, module_path):
            raise UnsupportedError(
                f"The {device_name.upper()} device of vllm-splice does not support the KV "
                f"connector {name}: {reason}. Start without --kv-transfer-config, or set its "
                "kv_connector to another."
            )


def _iter_connectors(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the name and module path of the connector in `fields`, or of a MultiConnector's."""
    name, module_path = fields.get("kv_connector"), fields.get("kv_connector_module_path") or ""
    if name == "MultiConnector" and not module_path:
        for child in fields.get("kv_connector_extra_config", {}).get("connectors", ()):
            yield from _iter_connectors(child)
    elif name:
        yield name, module_path


def _get_unsupported_reason(config: VllmConfig, name: str, module_path: str) -> str | None:
    from vllm.config import CUDAGraphMode
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if module_path.partition(".")[0] == "vllm_ascend":
        return "it is part of vllm-ascend"
    if module_path:
        return None
    if name in GPU_CONNECTORS:
        return "it needs a GPU's kernels or a transport library for GPUs"
    if name not in KVConnectorFactory._registry:
        return (
            "no connector has that name, and vllm-ascend's are not included. This device runs "
            f"{', '.join(PORTABLE_CONNECTORS)}, and those with a kv_connector_module_path"
        )
    # vLLM does not check these two, and the consumer would return wrong tokens.
    if name == FILE_CONNECTOR and config.parallel_config.tensor_parallel_size > 1:
        return "with --tensor-parallel-size above 1, all ranks would write the same files"
    if name == FILE_CONNECTOR and config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL:
        return "with cudagraph_mode FULL, a prefill's graph would skip its loads and saves"
    return None
