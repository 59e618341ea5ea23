"""The NPU's `KernelSet`."""

from vllm.config import VllmConfig

from vllm_plugin.devices.npu import (
    communicator,
    delta_rule,
    generations,
    int8_kernels,
    kernels,
    latent_attention,
    packed_rope,
    sampler,
)
from vllm_plugin.devices.npu.attention import BLOCK_SIZE, NpuAttention
from vllm_plugin.ops import lora
from vllm_plugin.ops.fused import GATED_DELTA_DECODE, LINEAR_ALL_REDUCE
from vllm_plugin.ops.kernel_set import Kernel, KernelSet


def create_kernel_set(max_decode_tokens: int | None = None) -> KernelSet:
    """Return the NPU's kernels.

    Args:
        max_decode_tokens: If given, all-reduces are fused into the matmuls of larger batches.
    """
    table = kernels.get_kernels() | int8_kernels.get_kernels() | latent_attention.get_kernels()
    table |= packed_rope.get_kernels() | sampler.get_kernels()
    table[GATED_DELTA_DECODE] = Kernel(delta_rule.gated_delta_decode, check_tokens=(17,))
    table[lora.LORA_SHRINK] = Kernel(lora.shrink_by_masking, check_tokens=(17,))
    table[lora.LORA_EXPAND] = Kernel(lora.expand_by_masking, check_tokens=(17,))
    if max_decode_tokens is not None:
        table[LINEAR_ALL_REDUCE] = Kernel(
            communicator.linear_all_reduce,
            min_tokens_exclusive=max_decode_tokens,
            get_unsupported_reason=communicator.get_group_reason,
        )
    return KernelSet(
        "npu",
        table,
        frozenset({NpuAttention.__name__, latent_attention.NpuLatentAttention.__name__}),
        convert_cache=kernels.convert_reference_cache,
        block_size=BLOCK_SIZE,
        skips_negative_slots=False,
    )


def get_fused_all_reduce_threshold(config: VllmConfig, device_name: str) -> int | None:
    """Return the token count above which matmul and all-reduce are fused, or None for never.

    The operator is for prefill, on a full mesh of Atlas A2 devices. It must not be captured.
    """
    parallel = config.parallel_config
    is_one_mesh = parallel.tensor_parallel_size in (2, 4, 8) and parallel.nnodes == 1
    if not (is_one_mesh and generations.ATLAS_A2.match(device_name)):
        return None
    return get_max_decode_batch_tokens(config)


def get_max_decode_batch_tokens(config: VllmConfig) -> int:
    """Return the token count above which a batch has a prefill and no graph."""
    capture_sizes = config.compilation_config.cudagraph_capture_sizes or []
    return max([config.scheduler_config.max_num_seqs, *capture_sizes])
