"""Shorten vLLM's warmup. Each function says why, and when it can be deleted."""

from contextlib import AbstractContextManager
from unittest.mock import patch

from vllm.config import VllmConfig


def limit_warmup_requests(config: VllmConfig, max_requests: int) -> AbstractContextManager[object]:
    """Make vLLM's warmup steps use at most `max_requests` requests, inside the block.

    Why: they use as many as the scheduler allows.
    Delete when: `warmup_kernels` takes a request count.
    """
    scheduler = config.scheduler_config
    return patch.object(scheduler, "max_num_seqs", min(scheduler.max_num_seqs, max_requests))


def skip_flashinfer_tuning() -> AbstractContextManager[object]:
    """Return a context in which vLLM's warmup does not run FlashInfer's autotuner.

    Why: on Hopper and later it imports FlashInfer and runs the largest batch, even for a model that
    calls none of its kernels.
    Delete when: it first looks for a layer that does.
    """
    return patch("vllm.model_executor.warmup.kernel_warmup.flashinfer_autotune", lambda _: None)


def skip_gated_delta_kernels() -> AbstractContextManager[object]:
    """Return a context in which vLLM's warmup does not build its Gated DeltaNet kernels.

    Why: it launches those Triton kernels for a Qwen hybrid on any device.
    Delete when: it first checks that the device has Triton.
    """
    target = "vllm.model_executor.warmup.kernel_warmup.qwen_triton_warmup"
    return patch(target, lambda *_: None)
