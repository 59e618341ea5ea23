"""Bidirectional attention without a KV cache, for vision encoders and encoder-only models."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
import torch_npu
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.weak import WeakTensorKeyDictionary
from vllm.model_executor.custom_op import maybe_get_oot_by_class
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.utils.math_utils import round_up
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata

from vllm_plugin.compiler.self_check import assert_matches_reference
from vllm_plugin.devices.attention import MetadataBuilder, TorchAttention, TorchAttentionBackend
from vllm_plugin.devices.npu import attention, self_check
from vllm_plugin.log import logger

MAX_TOKENS_PER_CALL, MAX_HEAD_SIZE, HEAD_ALIGNMENT = 65536, 256, 16
# vllm-ascend runs the head sizes between these two, such as the 72 of SigLIP, as the larger.
PADDED_HEAD_SIZES = 64, 128
# The ends of the self-check's sequences. The last has more than one tile of 128 rows.
CHECK_ENDS = 1, 10, 150
# An encoder passes the same device tensor to each layer, so only the first waits for its values.
_host_ends = WeakTensorKeyDictionary()


def run_encoder_attention(
    query: Tensor, key: Tensor, value: Tensor, ends: Sequence[int], scale: float, window: int = 0
) -> Tensor:
    """Return each sequence's attention over itself. The tensors are `[tokens, heads, head_size]`.

    Args:
        ends: The exclusive end of each sequence.
        window: A token attends to the `window - 1` before and after it, or with 0 to all.
    """
    head_size, (lower, upper) = query.shape[2], PADDED_HEAD_SIZES
    padded_size = upper if lower < head_size < upper else round_up(head_size, HEAD_ALIGNMENT)
    query, key, value = (
        pad(x, (0, padded_size - head_size)) if padded_size > head_size else x.contiguous()
        for x in (query, key, value)
    )
    band: dict[str, Any] = {}
    if window:
        band = dict.fromkeys(("pre_tokens", "next_tokens"), window - 1)
        band["sparse_mode"] = attention.BAND_MODE
        band["atten_mask"] = attention.get_causal_mask(query.device)
    output, _ = torch_npu.npu_fused_infer_attention_score(
        query,
        key,
        value,
        actual_seq_lengths=ends,
        actual_seq_lengths_kv=ends,
        num_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        scale=scale,
        input_layout="TND",
        **band,
    )
    return output[..., :head_size]


class NpuVisionAttention(MMEncoderAttention):
    """Serves all images and windows of a layer with one call, where vLLM makes one for each.

    Attributes:
        uses_operator: False once the self-check has failed. Then vLLM's implementation serves.
    """

    uses_operator = True

    @classmethod
    def register_override(cls) -> None:
        """Make vLLM construct this class, unless it already constructs another than its own."""
        if maybe_get_oot_by_class(MMEncoderAttention) is MMEncoderAttention:
            MMEncoderAttention.register_oot(cls)

    def forward_oot(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Tensor | None = None,
        sequence_lengths: Tensor | None = None,
    ) -> Tensor:
        """Return attention in the shape of `query`, which is `[batch, length, ...]`."""
        if not self.uses_operator or torch.compiler.is_compiling():
            return self.forward_native(query, key, value, cu_seqlens)
        batch_size, length = query.shape[:2]
        ends = _list_sequence_ends(cu_seqlens, batch_size, length)
        if not (
            query.dtype.itemsize == 2
            and self.head_size <= MAX_HEAD_SIZE
            and key.shape[1] == length
            and 0 < len(ends) <= attention.MAX_REQUESTS_PER_CALL
            and ends[-1] == batch_size * length <= MAX_TOKENS_PER_CALL
        ):
            return self.forward_native(query, key, value, cu_seqlens)
        q, k, v = (x.reshape(ends[-1], -1, self.head_size) for x in (query, key, value))
        return run_encoder_attention(q, k, v, ends, self.scale).contiguous().view(query.shape)


def _list_sequence_ends(cu_seqlens: Tensor | None, batch_size: int, length: int) -> list[int]:
    """Return the end of each non-empty sequence among the batch's tokens."""
    if cu_seqlens is None:
        return [length * (row + 1) for row in range(batch_size)] if length else []
    if cu_seqlens not in _host_ends:
        _host_ends[cu_seqlens] = [
            end for start, end in pairwise(cu_seqlens.tolist()) if end > start
        ]
    return _host_ends[cu_seqlens]


class EncoderMetadataBuilder(MetadataBuilder[list[int]]):
    """Builds the list of the requests' ends. A pooling model has no full graphs."""

    def build_metadata(self, batch: CommonAttentionMetadata) -> list[int]:
        """Return the exclusive end of each request's tokens."""
        return batch.query_start_loc_cpu[1 : batch.num_reqs + 1].tolist()


class NpuEncoderAttention(TorchAttention[list[int]]):
    """The attention of an encoder-only model."""

    def get_unsupported_features(self) -> Mapping[str, object]:
        """Return each limit of the operator, mapped to whether this layer exceeds it."""
        return {"soft caps": self.soft_cap, "more than 256 heads": self.num_heads > 256}

    def do_kv_cache_update(self, *args: object) -> None:
        """Do nothing: an encoder has no cache."""

    def forward_encoder(
        self, query: Tensor, key: Tensor, value: Tensor, metadata: list[int], output: Tensor
    ) -> None:
        """Write each request's attention to `output`, and zeros to the padding rows."""
        num_tokens = metadata[-1]
        if num_tokens < len(output):
            output[num_tokens:].zero_()
        q, k, v = (x[:num_tokens] for x in (query, key, value))
        output[:num_tokens] = run_encoder_attention(q, k, v, metadata, self.scale, self.window)


class NpuEncoderBackend(TorchAttentionBackend):
    """The NPU's attention backend for the layers of an encoder-only model."""

    supported_dtypes: ClassVar = attention.NpuAttentionBackend.supported_dtypes
    impl_class = NpuEncoderAttention
    builder_class = EncoderMetadataBuilder
    head_sizes = range(1, MAX_HEAD_SIZE + 1)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        """Return whether `attn_type` is encoder-only attention."""
        return attn_type == AttentionType.ENCODER_ONLY


def check_encoder_attention(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Compare the operator with PyTorch at the shapes of the encoder layers of `model`.

    A vision layer that fails returns to vLLM's implementation. Another raises RuntimeError.
    """
    impls = [getattr(module, "impl", module) for module in model.modules()]
    for shape in _group_by_shape(impls, NpuEncoderAttention):
        with self_check.fail_startup_on_error(f"Encoder attention of shape {shape[:3]}", dtype):
            compare_attention(*shape, dtype, device)
    for shape, layers in _group_by_shape(impls, NpuVisionAttention).items():
        try:
            compare_attention(*shape, dtype, device)
        except (RuntimeError, ValueError) as error:
            logger.warning("Vision attention failed its check, so PyTorch's will run: %s", error)
            for layer in layers:
                layer.uses_operator = False


def _group_by_shape(impls: Iterable[Any], cls: Any) -> dict[tuple[int, int, int, int], list[Any]]:
    """Return the instances of `cls` by their heads, KV heads, head size and the check's window."""
    groups: dict[tuple[int, int, int, int], list[Any]] = {}
    for impl in impls:
        if isinstance(impl, cls):
            window = self_check.WINDOW if getattr(impl, "window", 0) else 0
            shape = impl.num_heads, impl.num_kv_heads, impl.head_size, window
            groups.setdefault(shape, []).append(impl)
    return groups


def compare_attention(
    heads: int, kv_heads: int, head_size: int, window: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Raise ValueError if `run_encoder_attention` mismatches PyTorch on random inputs."""
    generator, tokens = torch.Generator().manual_seed(0), torch.arange(CHECK_ENDS[-1])
    inputs = [
        torch.randn(len(tokens), count, head_size, generator=generator).to(dtype)
        for count in (heads, kv_heads, kv_heads)
    ]
    sequences = torch.bucketize(tokens, torch.tensor(CHECK_ENDS), right=True)
    is_near = (tokens[:, None] - tokens).abs() < (window or len(tokens))
    mask = (sequences[:, None] == sequences) & is_near
    q, k, v = (x.float().transpose(0, 1) for x in inputs)
    expected = (
        scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1).to(dtype)
    )
    q, k, v = (x.to(device) for x in inputs)
    actual = run_encoder_attention(q, k, v, CHECK_ENDS, head_size**-0.5, window).cpu()
    tolerance = self_check.TOLERANCE
    assert_matches_reference(actual.flatten(1), expected.flatten(1), tolerance, per_row=True)
