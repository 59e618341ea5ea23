"""Base classes of the attention backends of the devices without Triton."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.nn import Module
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention import backend
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from vllm_plugin.devices.support import reject_layer_variants
from vllm_plugin.features.predicates import get_config_value, list_layer_shapes
from vllm_plugin.features.table import OTHER_MODEL
from vllm_plugin.patches.start_errors import UnsupportedError


def _format_device() -> str:
    return f"{current_platform.device_name.upper()} device"


class ImageSpan(NamedTuple):
    """Consecutive query tokens of one image, which attend to each other in both directions.

    Attributes:
        row: The index of their request in the batch.
        tokens: Their indices in the batch.
        key_end: The position in the request after the last of them.
    """

    row: int
    tokens: slice
    key_end: int


def list_image_spans(batch: CommonAttentionMetadata) -> list[ImageSpan]:
    """Return the spans of `batch` that have more than one token.

    A span extends only the end of its tokens' keys. Their start stays that of the sliding window,
    because vLLM either omits a range that exceeds the window or limits it in the same way.
    """
    spans = []
    for row, ranges in (batch.mm_req_doc_ranges or {}).items() if batch.max_query_len > 1 else ():
        start, end = batch.query_start_loc_cpu[row : row + 2].tolist()
        # From a position to its index in the batch. The bound is exact for a prefill.
        offset = end - int(batch.seq_lens_cpu_upper_bound[row])
        for first, last in ranges:
            tokens = slice(max(first + offset, start), min(last + 1 + offset, end))
            if tokens.stop - tokens.start > 1:
                spans.append(ImageSpan(row, tokens, tokens.stop - offset))
    return spans


class MetadataBuilder[Metadata](backend.AttentionMetadataBuilder):
    """Builds each step's `Metadata` from the batch alone, without cascade attention."""

    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # vLLM declares its constructor abstract, although it implements it.
        super().__init__(*args, **kwargs)

    def build_metadata(self, batch: CommonAttentionMetadata) -> Metadata:
        """Return the metadata of one step's batch."""
        raise NotImplementedError

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        """Return the result of `build_metadata`."""
        return self.build_metadata(common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Do nothing: `metadata` holds views of buffers that the step updates in place.

        A graph calls this only during capture, so the runner must advance any host values itself.
        """


class TorchAttention[Metadata](backend.AttentionImpl):
    """An attention layer's implementation, generic in the `Metadata` that its builder returns.

    The constructor takes vLLM's arguments, and raises UnsupportedError for ALiBi, for every unknown
    keyword that is not None, and for the features of `get_unsupported_features`.

    Attributes:
        window: The size of the sliding window in tokens, or 0 for full attention.
        soft_cap: The soft cap of the attention scores, or 0 for none.
        sinks: The layer's parameter with each head's attention sink, or None.
    """

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **features: Any,
    ) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.attn_type = attn_type
        self.window = sliding_window or 0
        self.soft_cap = float(logits_soft_cap or 0)
        self.sinks = sinks
        is_used = {name: x is not None for name, x in (features | {"ALiBi": alibi_slopes}).items()}
        is_used["sinks in an encoder"] = sinks is not None and attn_type != AttentionType.DECODER
        for variants in is_used, self.get_unsupported_features():
            reject_layer_variants(variants, f"The {_format_device()}'s attention does not support")

    def get_unsupported_features(self) -> Mapping[str, object]:
        """Return each attention feature that the device lacks, mapped to whether it is used."""
        raise NotImplementedError

    @staticmethod
    def require_causal(causal: bool | Tensor) -> None:
        """Raise ValueError unless a batch's `causal` is True."""
        if causal is not True:
            raise ValueError(f"The {_format_device()}'s paged attention needs causal=True.")

    def forward_decoder(
        self,
        query: Tensor,
        kv_cache: Tensor,
        metadata: Metadata,
        output: Tensor,
        uses_image_spans: bool = False,
    ) -> None:
        """Write attention of `query` over the paged `kv_cache` to `output`.

        It is causal, except within the batch's `ImageSpan`s if `uses_image_spans`.
        """
        raise NotImplementedError

    def forward_encoder(
        self, query: Tensor, key: Tensor, value: Tensor, metadata: Metadata, output: Tensor
    ) -> None:
        """Write bidirectional attention, without a KV cache, to `output`. It is optional."""
        raise NotImplementedError

    def forward(
        self,
        layer: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Write the layer's attention to `output` and return it. The KV write is a separate op."""
        if attn_metadata is None:  # The profile run has no KV cache.
            return output.zero_()
        if self.attn_type == AttentionType.ENCODER_ONLY:
            self.forward_encoder(query, key, value, attn_metadata, output)
        else:
            self.forward_decoder(query, kv_cache, attn_metadata, output, bool(layer.use_mm_prefix))
        return output


class TorchAttentionBackend(backend.AttentionBackend):
    """The capabilities that the CPU's and the NPU's attention backends have in common.

    Attributes:
        impl_class: The class of a layer's implementation.
        builder_class: The class of the metadata builder.
        head_sizes: The supported head sizes.
    """

    impl_class: type[TorchAttention]
    builder_class: type[MetadataBuilder]
    head_sizes: range
    supported_kv_cache_dtypes: ClassVar = ["auto"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        """Return the name that vLLM's backend enum reserves for out-of-tree backends."""
        return "CUSTOM"

    @classmethod
    def get_impl_cls(cls) -> type[TorchAttention]:
        """Return `impl_class`."""
        return cls.impl_class

    @classmethod
    def get_builder_cls(cls) -> type[MetadataBuilder]:
        """Return `builder_class`."""
        return cls.builder_class

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        """Return whether `head_size` is among `head_sizes`."""
        return head_size in cls.head_sizes

    @classmethod
    def supports_sliding_window(cls) -> bool:
        """Return True: both devices' kernels take a window."""
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        """Return True: both devices add sinks to the softmax's denominator."""
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        """Return True: both devices compute `ImageSpan`s."""
        return True

    @classmethod
    def select_backend(
        cls, requested: AttentionBackendEnum | None, layer: AttentionSelectorConfig
    ) -> str:
        """Return this class's import path for vLLM's attention selector.

        Args:
            requested: The backend that the user or vLLM asked for, if any.
            layer: The attention layer's requirements.

        Raises:
            UnsupportedError: If `requested` is another backend, or this one cannot run `layer`.
        """
        if requested is not None and requested.name != cls.get_name():
            raise UnsupportedError(
                f"The attention backend {requested.name} does not run on the {_format_device()}. "
                "Start without --attention-backend. If vLLM chose that backend for this model, the "
                "model needs an NVIDIA GPU."
            )
        if layer.kv_cache_dtype == str(layer.dtype).removeprefix("torch."):
            layer = layer._replace(kv_cache_dtype="auto")
        if reasons := cls.validate_configuration(device_capability=None, **layer._asdict()):
            flags = []
            if not cls.supports_kv_cache_dtype(layer.kv_cache_dtype):
                flags.append("--kv-cache-dtype")
            if not cls.supports_block_size(layer.block_size):
                flags.append("--block-size")
            fix, is_fixable = f"Start without {' and '.join(flags)}.", len(flags) == len(reasons)
            raise UnsupportedError(
                f"The {_format_device()} cannot run this attention: {'; '.join(reasons)} "
                f"(head_size={layer.head_size}, block_size={layer.block_size}, "
                f"kv_cache_dtype={layer.kv_cache_dtype}). {fix if is_fixable else OTHER_MODEL}"
            )
        return ".".join(cls.full_cls_name())


def check_attention_config(config: VllmConfig, model: ModelConfig) -> None:
    """Raise UnsupportedError if the device cannot run the attention of `model` in `config`.

    It selects the backend and constructs an implementation for each shape of layer, so that their
    checks run before any worker starts.
    """
    cache, attention = config.cache_config, config.attention_config
    is_encoder = model.attn_type == "encoder_only"
    layer = AttentionSelectorConfig(
        head_size=model.get_head_size(),
        dtype=model.dtype,
        kv_cache_dtype=cache.cache_dtype,
        block_size=cache.block_size if cache.user_specified_block_size else None,
        attn_type=AttentionType.ENCODER_ONLY if is_encoder else AttentionType.DECODER,
        use_mla=model.use_mla,
        use_non_causal=attention.use_non_causal,
        use_rswa=model.rswa_window is not None,
    )
    for requested in attention.backend, *attention.backend_per_kind.values():
        backend_path = current_platform.get_attn_backend_cls(requested, layer)
    for shape in list_layer_shapes(model):
        resolve_obj_by_qualname(backend_path).get_impl_cls()(
            num_heads=model.get_num_attention_heads(config.parallel_config, shape),
            head_size=shape.head_size,
            scale=1,
            num_kv_heads=model.get_num_kv_heads(config.parallel_config, shape),
            logits_soft_cap=get_config_value(model, "attn_logit_softcapping"),
            attn_type=layer.attn_type,
            kv_lora_rank=get_config_value(model, "kv_lora_rank") if model.use_mla else None,
        )
