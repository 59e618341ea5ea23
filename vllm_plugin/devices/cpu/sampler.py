"""The CPU's sampler."""

from vllm_plugin.worker.sampler import TorchSampler
from vllm_plugin.worker.top_k_top_p import apply_top_k_top_p


class CpuSampler(TorchSampler):
    """The torch sampler, with top-k and top-p applied by `apply_top_k_top_p`."""

    filter_logits = staticmethod(apply_top_k_top_p)
