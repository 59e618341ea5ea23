"""The plugin's settings as typed records. This module imports neither vLLM nor torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The value of `compilation_config.backend` that selects the plugin's pipeline.
BACKEND = "splice"
# The fields of `CompilationConfig` that list token or request counts to compile and to capture.
COMPILE_SIZE_LISTS = "compile_sizes", "compile_ranges_endpoints"
CAPTURE_SIZE_LISTS = (
    "cudagraph_capture_sizes",
    "prefill_cudagraph_capture_token_sizes",
    "decode_cudagraph_capture_request_sizes",
)


@dataclass(frozen=True)
class UserSettings:
    """The `splice` section of `--additional-config`.

    Attributes:
        disabled_rules: Names of the fusion rules that must not run.
        whole_steps: Whether decode steps may be captured as full-step graphs.
        in_flight_ms: The device time that the scheduler may enqueue as one multi-step batch.
        dependent_launch: Whether CUDA kernels use programmatic dependent launch.
        fused_sampler: Whether CUDA samples with the plugin's kernels instead of vLLM's.
        kernel_selection: How to choose between a kernel of the plugin's and a vendor's: by timing
            both, by fixed token limits, or always the plugin's.
        nz_weights: Whether the NPU casts the weights of a ModelSlim checkpoint to the NZ layout.
        pack_weights: Whether CUDA keeps 12-bit copies of large weights, for one-token steps.
        tiling_search_seconds: How long start-up searches for faster tilings of the kernels.
        sequence_parallel: Whether the NPU's tensor-parallel ranks shard the norms of a prefill.
    """

    disabled_rules: frozenset[str] = frozenset()
    whole_steps: bool = True
    in_flight_ms: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 5
    dependent_launch: bool = True
    fused_sampler: bool = True
    kernel_selection: Literal["measured", "static", "plugin"] = "measured"
    nz_weights: bool = True
    pack_weights: bool = False
    tiling_search_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    sequence_parallel: bool = False


@dataclass(frozen=True, kw_only=True)
class ResolvedSettings(UserSettings):
    """The user's settings, and the facts that vLLM's config loses once its defaults are filled in.

    Attributes:
        fallback_reason: Why vLLM's own pipeline compiles the model, or None if the plugin's does.
        has_default_graph_mode: Whether the user left `cudagraph_mode` and `splitting_ops` unset.
        ranks_on_host: The number of ranks of all data-parallel engines that share this host's
            memory, or 0 on a device other than the CPU. vLLM later rewrites each data-parallel
            engine's config to a single rank.
    """

    fallback_reason: str | None
    has_default_graph_mode: bool
    ranks_on_host: int


def get_resolved_settings(vllm_config: VllmConfig) -> ResolvedSettings:
    """Return the record that `patches.compilation_settings` attached to `vllm_config`."""
    return vllm_config.compilation_config.splice_settings
