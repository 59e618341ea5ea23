"""The NPU's sampler, which filters with `npu_top_k_top_p`."""

import torch
import torch_npu
from torch import Tensor

from vllm_plugin.compiler.check_inputs import create_specs
from vllm_plugin.compiler.self_check import Call
from vllm_plugin.ops import sampling
from vllm_plugin.ops.kernel_set import Kernel, KernelTable
from vllm_plugin.worker.sampler import TorchSampler


def top_k_top_p(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """Run `fused.TOP_K_TOP_P`.

    The operator documents a `top_k` of at most 1024, but vLLM passes the vocabulary's size for a
    request without one. vllm-ascend relies on that too, and the self-check covers it.
    """
    return torch_npu.npu_top_k_top_p(logits, p=top_p, k=top_k)


def get_kernels() -> KernelTable:
    """Return the entries of this module's kernels."""
    return {sampling.TOP_K_TOP_P: Kernel(top_k_top_p, check_tokens=(sampling.CHECK_ROWS,))}


class NpuSampler(TorchSampler):
    """The torch sampler, with top-k and top-p applied by `fused.TOP_K_TOP_P`."""

    @staticmethod
    def filter_logits(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
        """Return `logits` with -inf outside `top_k` and `top_p`, or unchanged if both are None."""
        if top_k is None and top_p is None:
            return logits
        return sampling.TOP_K_TOP_P.target(logits.float(), top_k, top_p)


def list_sampler_calls(sampler: object, device: torch.device) -> list[Call]:
    """Return the calls to self-check for `sampler`. Each set of filters has a kernel of its own."""
    if not isinstance(sampler, NpuSampler):
        return []
    samples = sampling.create_filter_samples(sampler.sampling_states.vocab_size)
    logits, top_k, top_p = create_specs(samples, torch.float32, device)
    filters = (top_k, top_p), (top_k, None), (None, top_p)
    return [(sampling.TOP_K_TOP_P.name, (logits, *pair)) for pair in filters]
