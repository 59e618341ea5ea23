"""Make vLLM select its real CUDA platform on a machine without a GPU."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.third_party import pynvml


def install_fake_nvml(scratch_directory, capability=(9, 0)):
    """Unless there is a GPU, load an empty libcuda and make NVML list eight GPUs of `capability`.

    Call it in a process of its own, before vLLM has selected a platform.
    """
    if torch.cuda.is_available():
        return
    libcuda_path = scratch_directory / "libcuda.so.1"
    soname = f"-Wl,-soname,{libcuda_path.name}"
    subprocess.check_call(["g++", "-shared", "-xc", os.devnull, soname, "-o", libcuda_path])
    ctypes.CDLL(libcuda_path)
    sys.setdlopenflags(os.RTLD_LAZY)
    pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: index
    pynvml.nvmlDeviceGetCudaComputeCapability = lambda handle: capability
    pynvml.nvmlDeviceGetName = lambda handle: "NVIDIA H100 80GB HBM3"
    pynvml.nvmlDeviceGetMemoryInfo = lambda handle: SimpleNamespace(total=80 << 30)
    pynvml.nvmlDeviceGetCount = lambda: 8
    # Only then does vLLM use Triton without a GPU.
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        import vllm.triton_utils  # noqa: F401
