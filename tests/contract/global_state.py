"""Snapshot the global state of vLLM, torch, Triton and Python.

`python -m tests.contract.global_state` imports every module of the plugin, and prints as JSON what
that changed. It first imports all that those modules import, which leaves only our own effects.
"""

import ast
import atexit
import gc
import importlib
import json
import logging
import operator
import os
import signal
import sys
import warnings
from contextlib import suppress
from types import ModuleType

from tests.contract import sources

WATCHED_PACKAGES = {"vllm", "torch", "triton", "logging", "gc", "sys"}
# Caches that Python fills as it imports, and when a dataclass reads a base class's annotations.
IGNORED_NAMES = {
    "path_importer_cache",
    "__annotations__",
    "__annotations_cache__",
    "__annotate_func__",
}


def take_snapshot():
    """Return the watched state by name: objects to compare by identity, and values by equality."""
    import torch
    from torch.utils._config_module import ConfigModule
    from triton import knobs

    objects, values = {}, {}

    def add_namespace(prefix, namespace):
        for name, value in list(vars(namespace).items()):
            key = f"{prefix}.{name}"
            if name in IGNORED_NAMES or value is sys.modules or issubclass(type(value), ModuleType):
                continue
            objects[key] = value
            if issubclass(type(value), dict):
                objects.update({f"{key}[{_describe(k)}]": v for k, v in dict.items(value)})
            elif type(value) in (list, set):
                objects.update({f"{key}[{_describe(item)}]": item for item in value})
            elif issubclass(type(value), type) and vars(value).get("__module__") == prefix:
                add_namespace(key, value)

    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in WATCHED_PACKAGES and module is not None:
            add_namespace(name, module)
            if isinstance(module, ConfigModule):
                overrides = {
                    key: entry.user_override.get() for key, entry in module._config.items()
                }
                objects |= {f"{name}:{key}": value for key, value in overrides.items()}
    # torch files each op that is looked up under the `id` of its function, with its name as value.
    objects = {key: value for key, value in objects.items() if not _is_our_op_name(value)}
    for name, group in vars(knobs).items():
        if isinstance(group, knobs.base_knobs):
            add_namespace(f"triton.knobs.{name}", group)
    for name, logger in [("root", logging.root), *logging.root.manager.loggerDict.items()]:
        if isinstance(logger, logging.Logger):
            state = logger.level, logger.filters[:], logger.handlers[:], logger.propagate
            if state != (logging.NOTSET, [], [], True):
                values[f"logger {name}"] = state
    values |= {f"os.environ[{name}]": value for name, value in os.environ.items()}
    values |= {f"op {name}": True for name in torch._C._dispatch_get_all_op_names()}
    # The count of frozen objects falls whenever one of them is freed.
    values["gc"] = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 0
    values["atexit"] = atexit._ncallbacks()
    values["signals"] = [signal.getsignal(number) for number in signal.valid_signals()]
    values["warnings"] = warnings.filters[:]
    values["sys"] = sys.getrecursionlimit(), sys.getswitchinterval(), sys.gettrace()
    values["torch"] = (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_rng_state().tolist(),
    )
    return objects, values


def list_changes(before, after):
    """Return the names of the state that differs between two snapshots, sorted."""
    missing, changes = object(), []
    for old, new, is_same in zip(before, after, (operator.is_, operator.eq), strict=True):
        keys = old.keys() | new.keys()
        changes += [
            key for key in keys if not is_same(old.get(key, missing), new.get(key, missing))
        ]
    return sorted(changes)


def _is_our_op_name(value):
    return type(value) is str and value.startswith("splice::")


def _describe(item):
    """Return a stable name for a key or an element, without running a foreign `__repr__`."""
    if type(item) in (str, int, bool, type(None)):
        return repr(item)
    is_op = type(item).__module__ == "torch._ops"
    return f"{item if is_op else type(item).__qualname__}@{id(item):x}"


def import_dependencies(module):
    """Run the top-level imports of `module` that are not of the plugin."""
    for node in sources.parse_module(module).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            name = getattr(node, "module", None) or node.names[0].name
            if not sources.is_in_package(name, sources.PLUGIN):
                with suppress(ImportError, AttributeError):  # Importing `module` reports it.
                    exec(ast.unparse(node), {})


def main():
    """Print the changes that importing the plugin makes, and the modules that cannot import."""
    modules = sources.list_modules(sources.PLUGIN)
    for module in modules:
        import_dependencies(module)
    preloaded = [module for module in modules if module in sys.modules]
    take_snapshot()  # Initialises whatever a snapshot itself creates lazily.
    before, missing_dependencies = take_snapshot(), {}
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            missing_dependencies[module] = error.name
        except AttributeError as error:  # vLLM's fusion passes look up its CUDA ops as they load.
            if "'_C' object" not in str(error):
                raise
            missing_dependencies[module] = "_C_stable_libtorch"
    changes = list_changes(before, take_snapshot())
    results = {"preloaded": preloaded, "missing": missing_dependencies, "changes": changes}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
