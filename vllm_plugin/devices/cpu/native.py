"""Load the kernel library built from `csrc/`, and launch its kernels."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Imported before the library loads, so that both use torch's OpenMP runtime and its threads.
import torch

Argument = int | float | None

# These must match the enums in csrc/.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
NORM_CODES = {"rms": 0, "offset_rms": 1, "layer": 2}
ACTIVATION_CODES = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "swigluoai": 4}
_ISAS = ("portable", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16")
_ERRORS: dict[int, tuple[type[Exception], str]] = {
    1: (IndexError, "slot_mapping has a slot outside the KV cache"),
    2: (IndexError, "positions has a position outside the cos_sin table"),
    3: (IndexError, "block_table has a block id outside the KV cache"),
    4: (ValueError, "query_start_loc or seq_lens is inconsistent with the batch or block_table"),
    5: (MemoryError, "could not allocate scratch memory"),
    6: (ValueError, "unsupported dtype, thread count or instruction set"),
    7: (IndexError, "topk_ids names an expert that does not exist"),
    8: (IndexError, "slots names a LoRA slot that does not exist"),
    9: (IndexError, "input_order has a column outside the input"),
}

_MODULE = "vllm_plugin.devices.cpu._kernels"
_C_TYPES = {"i": ctypes.c_int64, "f": ctypes.c_float, "p": ctypes.c_void_p}
# One key of `_C_TYPES` for each parameter in csrc/api.cpp. Spaces are ignored.
_SIGNATURES = {
    "splice_supports_isa": "i",
    "splice_get_active_isa": "",
    "splice_use_isa": "i",
    "splice_add_norm": "ii ii pi pi ippf pf p pi pp",
    "splice_activate": "ii ii ii pi p",
    "splice_sigmoid_mul": "ii iii pi pii p",
    "splice_gated_delta": "ii iiiiii pi pi i pppp f i pii pii ippp p",
    "splice_linear": "ii iii ii pi ippf pp fpi p",
    "splice_int4_linear": "ii iii ii pi ippf pp fpi p ii ppp",
    "splice_int4_dequantize": "ii ii pp ipp",
    "splice_int8_dequantize": "ii ii pp p",
    "splice_int8_linear": "ii iii ii pi ippf pp fpi p pppi",
    "splice_sandwich_linear": "ii iii pi pi ipppf pii pi pp",
    "splice_lora_product": "ii iii pi pi pii pi pi",
    "splice_experts": "ii iiiii i pi pp pp pp p",
    "splice_kv_write": "ii iii pi pi piiiii pi",
    "splice_rope_kv_write": "ii iii pi pi piiiii pi ipi pi pi iip ppfi iii iii ii pp",
    "splice_paged_attention": "ii iiii pi piiiii ipii pp fif pi pp",
    "splice_latent_rope_kv_write": "ii iii ii pi pi pi pf pip piiii piiii pi ppp",
    "splice_latent_attention": "ii ii iiii pi piiii p ipii pp f pi",
}
_launch_observer: Callable[..., None] | None = None


@functools.cache
def load_library() -> ctypes.CDLL:
    """Return the kernel library. It loads on first use, so importing the plugin never needs it."""
    spec = importlib.util.find_spec(_MODULE)
    try:
        if spec is None or spec.origin is None:
            raise OSError("the library was not built")
        loaded = ctypes.CDLL(spec.origin)
        for name, signature in _SIGNATURES.items():
            getattr(loaded, name).argtypes = [_C_TYPES[c] for c in signature.replace(" ", "")]
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"vllm-splice cannot load its CPU kernels ({error}). Install a C++17 compiler with "
            "OpenMP (g++, or clang++ and libomp), then reinstall with "
            "`pip install -v --force-reinstall --no-deps --no-cache-dir .` from the source tree, "
            "or in an editable install run `python setup.py build_ext --inplace`."
        ) from error
    return loaded


def launch_kernel(function: Callable[..., int], *args: Argument) -> None:
    """Run the kernel `function`, and raise the error of a non-zero status code.

    Every kernel call goes through here. `args` has addresses instead of tensors, so repeating a
    call repeats the computation on the current contents of the same memory.
    """
    if status := function(*args):
        error_type, message = _ERRORS[status]
        raise error_type(f"{function.__name__}: {message}")
    if _launch_observer:
        _launch_observer(function, *args)


@contextmanager
def observe_launches(observer: Callable[..., None]) -> Iterator[None]:
    """Call `observer` with the arguments of each successful `launch_kernel` inside the block."""
    global _launch_observer
    previous_observer, _launch_observer = _launch_observer, observer
    try:
        yield
    finally:
        _launch_observer = previous_observer


def get_supported_isas() -> list[str]:
    """Return the instruction sets of this CPU, slowest first. The last is the default."""
    return [name for code, name in enumerate(_ISAS) if load_library().splice_supports_isa(code)]


def get_active_isa() -> str:
    """Return the instruction set that the kernels currently use."""
    return _ISAS[load_library().splice_get_active_isa()]


def set_active_isa(name: str) -> None:
    """Switch every kernel in this process to the supported instruction set `name`."""
    if name not in _ISAS or load_library().splice_use_isa(_ISAS.index(name)):
        raise ValueError(f"this CPU runs {get_supported_isas()}, not {name!r}")
