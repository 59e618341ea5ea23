"""Warm up a Gated DeltaNet's checkpoint export on a fake GPU, then run vLLM's callers of it.

It needs a process of its own, for vLLM's real CUDA platform. It prints the kernels of each phase.

Usage: export_checkpoints.py MODEL_DIRECTORY SCRATCH_DIRECTORY PREFILL_BACKEND
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.fake_nvml import install_fake_nvml

install_fake_nvml(Path(sys.argv[2]))

import torch  # noqa: E402
from vllm import EngineArgs  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata  # noqa: E402
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as vllm_layer  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.v1.attention.backends.gdn_attn import GDNFlashInferCheckpointPlan  # noqa: E402
from vllm.v1.worker.workspace import init_workspace_manager  # noqa: E402

from tests.cuda.host.construct_model import construct_model  # noqa: E402
from tests.support.fake_gpu import FakeGpuDriver  # noqa: E402
from vllm_plugin.devices.cuda import jit_warmup  # noqa: E402
from vllm_plugin.devices.cuda.gated_delta import CudaGatedDeltaNet  # noqa: E402
from vllm_plugin.ops.gated_delta import split_projections  # noqa: E402

PROMPT_LENGTH, CHECKPOINT_OFFSET = 70, 64


def create_metadata(num_decodes):
    """Return what vLLM's prefills read of a batch whose last request has a checkpoint."""

    def create_int32(*values):
        return torch.tensor(values, dtype=torch.int32)

    offsets = create_int32(*[0] * num_decodes, CHECKPOINT_OFFSET)
    plan = torch.zeros(3 + num_decodes, dtype=torch.int64)
    return SimpleNamespace(
        checkpoint=MambaPrefillCheckpointMetadata(offsets, offsets.sign()),
        flashinfer_checkpoint_plan=GDNFlashInferCheckpointPlan(64, 1, plan[:2], plan[2:], None),
        non_spec_query_start_loc=create_int32(*range(num_decodes + 1), num_decodes + PROMPT_LENGTH),
        prefill_query_start_loc=create_int32(0, PROMPT_LENGTH),
        prefill_state_indices=create_int32(1),
        prefill_has_initial_state=torch.zeros(1, dtype=torch.bool),
        num_prefills=1,
        num_prefill_tokens=PROMPT_LENGTH,
        chunk_indices=None,
        chunk_offsets=None,
    )


def run_prefills(layer):
    """Run vLLM's prefill of `layer` with and without decodes, for each layout of its input."""
    conv_state, recurrent_state = layer.kv_cache
    states = {"ssm_state": recurrent_state, "conv_state": conv_state.mT}
    gate_width = 2 * layer.num_v_heads
    for num_decodes in 0, 1:
        shape = num_decodes + PROMPT_LENGTH, len(layer.in_proj_weight)
        product = torch.zeros(shape, dtype=layer.model_config.dtype)
        qkvz, ba = product[:, :-gate_width], product[:, -gate_width:]
        merged = split_projections(qkvz, ba, layer.get_states(None), False)[0]
        separate = split_projections(qkvz.contiguous(), ba, layer.get_states(None), False)[0]
        for channels in merged, separate, merged.contiguous():
            arguments = *[product] * 5, create_metadata(num_decodes)
            if layer.gdn_prefill_backend == "flashinfer":
                layer._forward_flashinfer_prefill(
                    *arguments, conv_input=channels, output=None, **states
                )
            else:
                layer._forward_triton_prefill_with_checkpoints(
                    *arguments, conv_input=channels, **states
                )


def main():
    """Print the builds of the warmup, and the builds and launches of the prefills."""
    monkeypatch = pytest.MonkeyPatch()
    gpu = FakeGpuDriver().install(monkeypatch)
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda f: f())
    monkeypatch.setattr(current_platform, "current_device", lambda: "meta")
    # The recurrence itself needs a GPU, on which its kernels are tuned.
    for name in "fla_chunk_gated_delta_rule", "fi_chunk_gated_delta_rule":
        monkeypatch.setattr(vllm_layer, name, lambda **_: (None, None))
    monkeypatch.setattr(vllm_layer, "gather_initial_states", lambda state, *_: state[:1])
    options = {"dtype": "bfloat16", "skip_tokenizer_init": True, "enable_prefix_caching": True}
    options |= {"max_num_seqs": 4, "gdn_prefill_backend": sys.argv[3]}
    config = EngineArgs(sys.argv[1], **options).create_engine_config()
    CudaGatedDeltaNet.register_override()
    construct_model(config)
    init_workspace_manager(torch.device("cpu"))
    modules = config.compilation_config.static_forward_context.values()
    layers = [module for module in modules if isinstance(module, CudaGatedDeltaNet)]
    with set_current_vllm_config(config):
        for layer in layers:
            page_size = layer.get_kv_cache_spec(config).page_size_bytes
            layer.bind_kv_cache(torch.zeros(2, 1, 1, page_size, dtype=torch.int8))
    jit_warmup.warm_up_checkpoint_export(config)
    results = {"warmup_builds": [build.name for build in gpu.builds]}
    gpu.builds.clear()
    gpu.launches.clear()
    for layer in layers:
        run_prefills(layer)
    results |= {"backend": layers[0].gdn_prefill_backend, "launches": gpu.launches}
    print(json.dumps(results | {"builds": gpu.builds}))


if __name__ == "__main__":
    main()
