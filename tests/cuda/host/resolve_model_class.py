"""Print as JSON which class serves Qwen3.5 on vLLM's real CUDA platform, in several deployments.

It needs a process of its own. Usage: resolve_model_class.py SCRATCH_DIRECTORY
"""

import json
import os
import pickle
import sys
from pathlib import Path
from unittest.mock import patch

from tests.support.fake_nvml import install_fake_nvml

BREAKABLE = "VLLM_USE_BREAKABLE_CUDAGRAPH"


def describe_deployment(deployment, directory):
    """Return the model class's module, the compilation mode and `use_breakable_cudagraph`."""
    from vllm.model_executor.model_loader.utils import get_model_cls

    from tests.support.features import create_vllm_config
    from vllm_plugin.devices.cuda.worker import CudaWorker

    config = pickle.loads(pickle.dumps(create_vllm_config(deployment, directory)))
    with patch.dict(os.environ, deployment.environment):
        config.__post_init__()  # As the engine's process does.
    stock_class = get_model_cls(config.model_config)  # vLLM caches it.
    with CudaWorker(config, 0, 0, "").session.hooks:
        module_name = get_model_cls(config.model_config).__module__
    assert get_model_cls(config.model_config) is stock_class
    compilation = config.compilation_config
    return module_name, compilation.mode.name, compilation.use_breakable_cudagraph


def describe_deployments(directory):
    """Return the result of `describe_deployment` for each deployment, by name."""
    from tests.support.features import Deployment

    deployments = {
        "default": Deployment(),
        "moe": Deployment(family="qwen3_5_moe_text"),
        "not breakable": Deployment(environment={BREAKABLE: "0"}),
        "breakable": Deployment(environment={BREAKABLE: "1"}),
        "eager": Deployment({"enforce_eager": True}),
        "inductor": Deployment({"compilation_config": {"backend": "inductor"}}),
        "lora": Deployment({"enable_lora": True}),
    }
    return {
        name: describe_deployment(
            each if name == "moe" else each._replace(family="qwen3_5_text"), directory / name
        )
        for name, each in deployments.items()
    }


if __name__ == "__main__":
    install_fake_nvml(scratch_directory := Path(sys.argv[1]))
    print(json.dumps(describe_deployments(scratch_directory)))
