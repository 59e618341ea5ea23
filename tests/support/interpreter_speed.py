"""Skip the work of Triton's interpreter that affects no result, which is half of its time."""

import dataclasses
import functools
import operator
from contextlib import contextmanager
from unittest.mock import patch

import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def _get_language_modules(function):
    """Return the names of the modules that the interpreter patches before it calls `function`."""
    values = function.__globals__.values()
    return frozenset(value.__name__ for value in values if value is tl or value is tl.core)


@contextmanager
def _patch_language_once():
    """Patch `tl` once for each launch, not again in each call of a device function."""
    patch_language, restore_language = interpreter._patch_lang, interpreter._LangPatchScope.restore
    patched_modules = set()

    def patch_new_modules(function):
        if (modules := _get_language_modules(function)) in patched_modules:
            return None  # Only a launch uses the scope, and it is the first caller.
        scope = patch_language(function)
        patched_modules.add(modules)
        return scope

    def end_launch(scope):
        patched_modules.clear()
        restore_language(scope)

    with (
        patch.object(interpreter, "_patch_lang", patch_new_modules),
        patch.object(interpreter._LangPatchScope, "restore", end_launch),
    ):
        yield


@contextmanager
def _cache_types():
    """Cache the NumPy dtypes, block types and tensor shapes that each operation constructs."""
    get_numpy_dtype, numpy_dtypes = interpreter._get_np_dtype, {}
    initialize_block_type, block_types = tl.block_type.__init__, {}
    initialize_tensor, tensors = tl.tensor.__init__, {}

    def get_cached_dtype(dtype):
        if (name := dtype.scalar.name) not in numpy_dtypes:
            numpy_dtypes[name] = get_numpy_dtype(dtype)
        return numpy_dtypes[name]

    def copy_block_type(self, element_ty, shape):
        if (key := (element_ty.name, *map(operator.index, shape))) not in block_types:
            initialize_block_type(self, element_ty, shape)
            block_types[key] = dict(vars(self))
        vars(self).update(block_types[key], element_ty=element_ty)

    def copy_tensor(self, handle, type):
        if type.name not in tensors:
            initialize_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    with (
        patch.object(interpreter, "_get_np_dtype", get_cached_dtype),
        patch.object(tl.block_type, "__init__", copy_block_type),
        patch.object(tl.tensor, "__init__", copy_tensor),
    ):
        yield


@contextmanager
def skip_redundant_work():
    """Apply the patches of this module within the block."""
    # Without `debug`, the interpreter computes each overflow check and discards the result.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    with _patch_language_once(), _cache_types(), patch.object(builder, "options", options):
        yield
