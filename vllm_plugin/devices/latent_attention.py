"""Multi-head latent attention (MLA) on the devices without Triton.

vLLM's MLA layer sends decodes through its own matmuls and prefills to `forward_mha`. Here the
metadata declares no decodes, so one call of the device's kernel serves the whole batch.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from vllm_plugin.devices.attention import TorchAttention, TorchAttentionBackend
from vllm_plugin.devices.support import reject_layer_variants

# The arguments of vLLM's layer that the shapes of a call's tensors also give.
_IMPLIED_SIZES = "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim"


@dataclass
class LatentMetadata[Metadata]:
    """The device's paged attention metadata, with the counts that vLLM's MLA layer reads."""

    paged: Metadata
    num_actual_tokens: ClassVar = None  # The layer slices by it. The kernels handle padding rows.
    num_decodes: ClassVar = 0
    num_decode_tokens: ClassVar = 0
    num_prefills: ClassVar = 0


class TorchLatentAttention[Metadata](TorchAttention[Metadata]):
    """An MLA layer's implementation, for a device that supplies its attention and cache write.

    Attributes:
        latent_dim: The width of a cached latent. `head_size` also counts the rotary key.
        up_projection: The layer's `kv_b_proj`. Nothing is derived from its weight, so the weight
            can be updated in place. It is None in the check of a config, which has no layers.
    """

    def __init__(
        self,
        *,
        kv_lora_rank: int,
        kv_b_proj: Any = None,
        **options: Any,
    ) -> None:
        self.latent_dim, self.up_projection = kv_lora_rank, kv_b_proj
        super().__init__(**{name: x for name, x in options.items() if name not in _IMPLIED_SIZES})
        variants = {
            "a sliding window": self.window,
            "a bias in kv_b_proj": getattr(kv_b_proj, "bias", None) is not None,
        }
        reject_layer_variants(variants, "The MLA layer of this device does not support")

    def write_cache(self, latent: Tensor, key: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        """Store `latent` and `key`, each `[tokens, 1, width]`, in `kv_cache` at `slots`."""
        raise NotImplementedError

    def forward_latent(
        self, query: Tensor, kv_cache: Tensor, up_weight: Tensor, metadata: Metadata, output: Tensor
    ) -> None:
        """Write MLA to `output`. `ops.latent_attention.latent_attention` describes the tensors."""
        raise NotImplementedError

    def do_kv_cache_update(
        self, latent: Tensor, key: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *scaling: Any
    ) -> None:
        """Store a batch's latents and rotary keys, if no fused op has."""
        if kv_cache.numel():
            self.write_cache(latent.unsqueeze(1), key, kv_cache, slot_mapping)

    def forward_mha(
        self,
        query: Tensor,
        latent: Tensor,
        key: Tensor,
        kv_cache: Tensor,
        metadata: LatentMetadata[Metadata],
        k_scale: Tensor,
        output: Tensor,
        output_scale: None = None,
    ) -> None:
        """Write the attention of the whole batch to `output`. Its tokens are already cached."""
        heads = output.unflatten(1, (query.shape[1], -1))
        self.forward_latent(query, kv_cache, self.up_projection.weight, metadata.paged, heads)

    def reserve_workspace(self) -> None:
        """Do nothing: the kernels keep no memory between calls."""


class TorchLatentBackend(TorchAttentionBackend):
    """The capabilities that the CPU's and the NPU's MLA backends have in common."""

    @classmethod
    def is_mla(cls) -> bool:
        """Return True, so that vLLM selects this backend only for MLA layers."""
        return True


class UnusedPrefillBackend:
    """The prefill backend that vLLM's MLA layer constructs, and that only its own kernels call."""

    def __init__(self, **dimensions: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        """Return the name that vLLM logs."""
        return TorchLatentBackend.get_name()
