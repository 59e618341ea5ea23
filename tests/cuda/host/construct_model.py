"""Construct the CUDA worker and a model on vLLM's real CUDA platform, and print what was imported.

It needs a process of its own. Usage: construct_model.py MODEL_DIRECTORY SCRATCH_DIRECTORY
"""

import itertools
import json
import multiprocessing
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from tests.support.fake_nvml import install_fake_nvml


def construct_model(config):
    """Construct the worker and the model without weights, and make a new sampler's query."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.gpu.sample import sampler

    from vllm_plugin.compiler.tracing import register_compiled_modules
    from vllm_plugin.devices.cuda.worker import CudaWorker

    worker = CudaWorker(config, 0, 0, "")
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        init_distributed_environment(1, 0, f"file://{sys.argv[2]}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        with torch.device("meta"), register_compiled_modules(worker.session):
            initialize_model(config)
    sampler.flashinfer_sampler_supported()


def list_backend_pairs(config):
    """Return the plugin's and stock vLLM's attention backend for various GPUs and layers."""
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.platforms.cuda import CudaPlatform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    pairs = []
    for major, dtype, head_size in itertools.product(
        (8, 9, 10, 12), (torch.bfloat16, torch.float32), (64, 512)
    ):
        layer = AttentionSelectorConfig(head_size, dtype, "auto", None)
        capability = DeviceCapability(major, 0)
        with (
            set_current_vllm_config(config),
            patch.object(CudaPlatform, "get_device_capability", return_value=capability),
        ):
            platforms = current_platform, CudaPlatform
            pairs.append([each.get_attn_backend_cls(None, layer) for each in platforms])
    return pairs


def print_results(config):
    """Print whether constructing the model imported FlashInfer, and `list_backend_pairs`."""
    construct_model(config)
    results = {"has_flashinfer": "flashinfer" in sys.modules}
    print(json.dumps(results | {"backend_pairs": list_backend_pairs(config)}), flush=True)


if __name__ == "__main__":
    install_fake_nvml(Path(sys.argv[2]))
    from vllm import EngineArgs
    from vllm.model_executor.models import registry

    registry._SUBPROCESS_COMMAND = ["false"]  # So the model class must be inspected in a fork.
    arguments = EngineArgs(sys.argv[1], dtype="bfloat16", skip_tokenizer_init=True)
    engine = multiprocessing.get_context("fork").Process(
        target=print_results, args=[arguments.create_engine_config()]
    )
    engine.start()
    engine.join()
    sys.exit(engine.exitcode)
