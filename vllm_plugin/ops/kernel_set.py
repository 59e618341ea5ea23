"""How a device declares which fused ops it has kernels for, and at which token counts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from vllm_plugin.ops.attention import Softmax
from vllm_plugin.ops.check_spec import Arguments, CheckBatch
from vllm_plugin.ops.definition import FusedOp

# A vendor's tile sizes are not published. These counts exceed the powers of two that it may use.
VENDOR_CHECK_TOKENS = (17, 67, 131, 517)
# Functions that launch kernels and can be captured in a graph, like consecutive layers of a step.
Launches = Sequence[Callable[[], Any]]


@dataclass(frozen=True)
class Competitor:
    """The vendor's kernels that run if no rule produces a fused op. The faster side is selected.

    Attributes:
        name: Its name in the report.
        static_max_tokens: The largest token count at which the plugin's kernel is used if timing
            is off, or if it is a tie.
        bind: Maps the kernel's arguments to a function that launches the vendor's kernels, and the
            pointwise kernels that would remain around them. `bind` itself does the work that a
            step does once for all layers.
        bind_layers: Replaces `bind` if the vendor's side needs real layers. Maps the model's layers
            by name, and the specs of a call by parameter name, to the plugin's launches and as many
            of the vendor's. The former take the keyword `tiling`, if the kernel has alternatives.
        cold_parameter: For `bind`, the tensor that a step reads from memory, never from a cache.
        residual_parameter: The addend of the op's result. If it is fused, the next op can fuse its
            norm. Otherwise the norm's launch adds it, so the vendor's side must not.
        get_batches: For attention, maps the specs of a call by parameter name to the batches to
            time. In each, the requests other than padding have the same length.
        max_context: For attention, the longest context that a request can have.
        runs_fused_ops: Whether it consists of other fused ops, whose calls must be timed too.
    """

    name: str
    static_max_tokens: int
    bind: Callable[..., Callable[[], Any]] | None = None
    bind_layers: Callable[[Mapping[str, Any], Arguments], tuple[Launches, Launches]] | None = None
    cold_parameter: str = "weight"
    residual_parameter: str | None = None
    get_batches: Callable[[Arguments], Sequence[CheckBatch]] = lambda specs: [()]
    max_context: int = 0
    runs_fused_ops: bool = False


class KernelTimer(Protocol):
    """Times kernels as a step runs them. It may hold device memory only while it is entered."""

    @property
    def cache_bytes(self) -> int:
        """The size of the device's last-level cache."""

    @property
    def factors(self) -> Mapping[str, Any]:
        """What timings depend on, other than the device's name and the Python packages."""

    def __enter__(self) -> object: ...

    def __exit__(self, *exception: Any) -> None: ...

    def time_launches(self, sides: Sequence[Launches]) -> list[float]:
        """Return the device's seconds for each of `sides`, starting with an empty cache."""


@dataclass(frozen=True)
class Kernel:
    """A device's implementation of one fused op.

    Attributes:
        run: The kernel, with the signature of the op's reference.
        range_endpoints: The largest token count of each variant, ascending. Above the last, the
            unfused ops are faster. Each variant gets its own compile range, so that warmup runs
            it. Empty means any count.
        min_tokens_exclusive: It serves only token counts above this one.
        get_unsupported_reason: Maps specs of the torch op's arguments to why the kernel cannot
            take them, or to None if it can.
        disabled_reason: Why no rule may produce the op in this deployment.
        check_tokens: Token counts that together reach each of its code paths. No larger count
            reaches a new one.
        check_outputs: For a matmul, maps a token count to the number of output columns that reach
            each code path. None means all columns.
        check_batches: For attention, maps a token count and the sliding window to batches of at
            most that many query tokens.
        fallback: What the op runs if the kernel fails its self-check. None means the reference.
        competitor: What it is timed against, for each call and each of `range_endpoints`. None
            means that it is always used.
        get_tilings: Maps the arguments of `run` to the alternatives to its default tiling, most
            promising first. `run` takes one as its keyword `tiling`, a plain tuple of integers.
            Each must be valid for all token counts between the same two `range_endpoints`.
        get_start_tilings: Like `get_tilings`, for those few of them that the first start times too.
        samples: Replaces the op's `CheckSpec.samples`, if the kernel cannot take those.
    """

    run: Callable[..., Any]
    range_endpoints: tuple[int, ...] = ()
    min_tokens_exclusive: int = 0
    get_unsupported_reason: Callable[..., str | None] = lambda *arguments: None
    disabled_reason: str | None = None
    check_tokens: tuple[int, ...] = VENDOR_CHECK_TOKENS
    check_outputs: Callable[[int], int] | None = None
    check_batches: Callable[[int, int], Sequence[CheckBatch]] | None = None
    fallback: Callable[..., Any] | None = None
    competitor: Competitor | None = None
    get_tilings: Callable[..., Sequence[tuple[int, ...]]] = lambda *arguments: ()
    get_start_tilings: Callable[..., Sequence[tuple[int, ...]]] | None = None
    samples: tuple[Any, ...] | None = None

    @property
    def max_tokens(self) -> float:
        """The largest token count that it serves, which may be infinite."""
        return max(self.range_endpoints, default=float("inf"))

    @property
    def boundaries(self) -> set[int]:
        """The counts at which compile ranges must end for the kernel to serve all that it can."""
        return {*self.range_endpoints, self.min_tokens_exclusive} - {0}

    def get_check_counts(self, start: int, end: float) -> list[int]:
        """Return the token counts at which to self-check it for serving `start` to `end` tokens."""
        if end < start:
            return []
        largest = max(*self.check_tokens, self.min_tokens_exclusive + 1)
        inside = (count for count in self.check_tokens if start <= count <= end)
        return sorted({min(start, largest), int(min(end, largest)), *inside})


# What the `get_kernels` function of a device's kernel module returns.
KernelTable = dict[FusedOp, Kernel]


@dataclass(frozen=True)
class KernelSet:
    """A device's kernels, and what fusion and the self-check must know about the device.

    Attributes:
        attention_impls: The names of the vLLM attention classes whose cache layout the fused KV
            write supports.
        convert_cache: Converts a cache from the layout of `ops.rotary.kv_write` to their layout.
        block_size: The cache's usual block size, for which a kernel may be specialised.
        skips_negative_slots: Whether padding reaches the KV write as the slot -1.
        get_inductor_target: If Inductor can generate code for the device, returns the properties of
            the machine that this code depends on.
        compile_only: For JIT-compiled kernels, returns a context in which a call starts the
            kernel's compilation and launches nothing. The compilations run in parallel, and have
            finished when the context exits.
        get_softmax: Maps an attention layer to its softmax parameters, or to the reason why only
            vLLM's kernel can compute it.
        cache_dtypes: The FP8 dtypes of a KV cache that the fused KV write and attention support.
        timer: Times each kernel that has a `competitor`. Without one, those are always used.
    """

    device_type: str
    kernels: Mapping[FusedOp, Kernel]
    attention_impls: frozenset[str]
    convert_cache: Callable[[Tensor], Tensor] = lambda cache: cache
    block_size: int = 16
    skips_negative_slots: bool = True
    get_inductor_target: Callable[[], Mapping[str, object]] | None = None
    compile_only: Callable[[], AbstractContextManager[Any]] | None = None
    get_softmax: Callable[[nn.Module], Softmax | str] = lambda _: "the device fuses no attention"
    timer: KernelTimer | None = None
    cache_dtypes: frozenset[torch.dtype] = frozenset()

    def install(self, dispatch_key: str) -> None:
        """Make each op run its kernel for `dispatch_key`."""
        for op, kernel in self.kernels.items():
            op.install(kernel.run, dispatch_key)
