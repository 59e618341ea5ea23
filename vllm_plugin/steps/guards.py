"""Guards on the Python state that vLLM reads at every step, but a graph only at capture."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter, call, itemgetter
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_plugin.patches.change_detection import profile_calls
from vllm_plugin.steps.static_sampler import list_sampler_stages

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")
# What every fallback step calls or reads, and a full step does not, or only for a new batch.
_RUNNER_NAMES = ["model_state", "sampler", "masked_token_ids", "sample", "postprocess_sampled"]
_RUNNER_NAMES += ["prepare_inputs", "prepare_attn"]
_MODEL_STATE_NAMES = ("model", "compute_sample_logits", "prepare_inputs", "postprocess_state")
_SAMPLING_STATE_METHODS = ("apply_temperature", "apply_min_p", "get_top_k_top_p")
_KNOWN_PACKAGES = "torch.", "vllm.", "vllm_plugin."


def _make_address_getter(*names: str) -> Callable[[dict[str, Tensor]], list[int]]:
    return lambda tensors: [tensors[name].data_ptr() for name in names]


class Guard(NamedTuple):
    """One guarded value, which `make_getter(name)(container)` reads.

    Attributes:
        label: The value's qualified name, for the log.
        make_getter: Returns a getter for one name or, as `itemgetter` does, for several.
    """

    label: str
    container: Any
    name: str
    make_getter: Callable[..., Callable[[Any], Any]]


class GuardSet:
    """The values of some guards at construction, compared in one pass that runs in C."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        groups: defaultdict[object, dict[str, Guard]] = defaultdict(dict)
        for guard in guards:
            groups[id(guard.container), guard.make_getter][guard.name] = guard
        self._guards = [guard for group in groups.values() for guard in group.values()]
        self._values = [_copy_containers(_read_guard(guard)) for guard in self._guards]
        self._getters, self._containers = [], []
        for group in groups.values():
            first = next(iter(group.values()))
            self._getters.append(first.make_getter(*group))
            self._containers.append(first.container)
        self._expected = list(map(_copy_containers, map(call, self._getters, self._containers)))

    def is_unchanged(self) -> bool:
        """Return whether every guard has its recorded value."""
        try:
            return list(map(call, self._getters, self._containers)) == self._expected
        except Exception:  # A name was deleted, or a new value is an array with no truth value.
            return False

    def list_changes(self, include_addresses: bool = True) -> list[str]:
        """Return the label of each guard that does not have its recorded value."""
        return [
            guard.label
            for guard, value in zip(self._guards, self._values, strict=True)
            if (include_addresses or guard.make_getter is not _make_address_getter)
            and not _has_value(guard, value)
        ]


def has_hooks(guards: Iterable[Guard]) -> bool:
    """Return whether a module call that `guards` cover runs any forward hook."""
    return any(_read_guard(guard) for guard in guards if guard.name in _HOOKS + _GLOBAL_HOOKS)


def find_external_function(guards: Iterable[Guard]) -> str | None:
    """Return the label of a guarded function from outside `_KNOWN_PACKAGES`, or None."""
    for guard in guards:
        # Unlike `__module__`, this is not copied by `functools.wraps`. A method forwards it.
        namespace = getattr(_read_guard(guard), "__globals__", None)
        if namespace and not namespace.get("__name__", "").startswith(_KNOWN_PACKAGES):
            return guard.label
    return None


def _read_guard(guard: Guard) -> Any:
    return guard.make_getter(guard.name)(guard.container)


def _has_value(guard: Guard, value: Any) -> bool:
    try:
        # In lists, because they compare identity first.
        return [_read_guard(guard)] == [value]
    except Exception:
        return False


def _copy_containers(value: Any) -> Any:
    """Copy lists, dicts and sets, so that a change in place is noticed."""
    if type(value) is tuple:
        return tuple(map(_copy_containers, value))
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def _guard_attributes(owner: Any, names: Iterable[str]) -> Iterator[Guard]:
    """Yield guards for each of `names` that `owner` has, other than properties."""
    namespaces = [vars(owner)]
    if isinstance(owner, nn.Module):
        # Its `__getattr__` finds these in Python, which takes ten times as long.
        namespaces += [owner._modules, owner._parameters, owner._buffers]
    for name in names:
        namespace = next((namespace for namespace in namespaces if name in namespace), None)
        if namespace is None:
            yield from _guard_class_attribute(owner, name)
        else:
            factory = _make_address_getter if isinstance(namespace[name], Tensor) else itemgetter
            yield Guard(f"{type(owner).__name__}.{name}", namespace, name, factory)


def _guard_class_attribute(owner: Any, name: str) -> Iterator[Guard]:
    """Guard the lookup on `owner`, and each base class's method that `super()` leads to."""
    is_overridden = False
    for cls in type(owner).__mro__:
        if name not in vars(cls):
            continue
        definition = vars(cls)[name]
        is_method = isinstance(definition, FunctionType | staticmethod | classmethod)
        if is_method or not hasattr(definition, "__get__"):
            yield Guard(f"{cls.__name__}.{name}", cls if is_overridden else owner, name, attrgetter)
        if not (isinstance(definition, FunctionType) and "super" in definition.__code__.co_names):
            return
        is_overridden = True


def _guard_globals(namespace: dict[str, Any], names: Iterable[str]) -> Iterator[Guard]:
    for name in names:
        if name in namespace and not isinstance(namespace[name], ModuleType):
            yield Guard(f"{namespace.get('__name__')}.{name}", namespace, name, itemgetter)


def _guard_module_call(module: nn.Module) -> Iterator[Guard]:
    yield from _guard_attributes(module, ("__call__", "forward", *_HOOKS))
    yield from _guard_globals(vars(torch_module), _GLOBAL_HOOKS)


def _guard_frame(code: CodeType, namespace: dict[str, Any], args: list[Any]) -> Iterator[Guard]:
    """Guard the names in `code`: as globals, and on `args` and the objects reached from them."""
    yield from _guard_globals(namespace, code.co_names)
    pending, seen = list(args), set()
    while pending:
        owner = pending.pop()
        is_instance = hasattr(owner, "__dict__") and not inspect.isroutine(owner)
        if id(owner) in seen or not is_instance or isinstance(owner, Tensor | ModuleType | type):
            continue
        seen.add(id(owner))
        for guard in _guard_attributes(owner, code.co_names):
            yield guard
            pending.append(_read_guard(guard))


def _guard_methods(owner: Any, entry_points: Iterable[str]) -> Iterator[Guard]:
    """Guard `entry_points`, the methods of `owner` that they reach, and what those read."""
    names = list(entry_points)
    for name in names:
        for cls in type(owner).__mro__:
            if isinstance(function := vars(cls).get(name), FunctionType):
                read_names = function.__code__.co_names
                yield from _guard_globals(function.__globals__, read_names)
                names += [read_name for read_name in read_names if read_name not in names]
    yield from _guard_attributes(owner, names)


@contextmanager
def trace_module_reads() -> Iterator[list[Guard]]:
    """Yield a list that on exit guards what the block's functions read of modules.

    It follows the functions that take a module as an argument, such as `compute_logits`, a logits
    processor's methods and the LM head's `quant_method.apply`.
    """
    guards: list[Guard] = []
    calls: list[tuple[CodeType, dict[str, Any], list[Any]]] = []

    def record_call(frame: FrameType) -> None:
        code = frame.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        args = [frame.f_locals.get(name) for name in (*names, *code.co_freevars)]
        if any(isinstance(arg, nn.Module) for arg in args):
            calls.append((code, frame.f_globals, args))

    with profile_calls(record_call):
        yield guards
    for code, namespace, args in calls:
        if namespace is not vars(torch_module):
            guards += _guard_frame(code, namespace, args)
        elif code is nn.Module._call_impl.__code__:
            guards += _guard_module_call(args[0])


def list_sampler_guards(sampler: Sampler) -> list[Guard]:
    """Return guards on the code of `sampler` and of the stages that a graph captures."""
    guards = [
        *_guard_methods(sampler, ["__call__"]),
        *_guard_methods(sampler.sampling_states, _SAMPLING_STATE_METHODS),
    ]
    captured_states = [stage.state for stage in list_sampler_stages(sampler)]
    for processor in sampler.logits_processors:
        if processor in captured_states:
            guards += _guard_methods(processor, ["apply"])
    return guards


def list_sampling_guards(runner: GPUModelRunner) -> list[Guard]:
    """Return guards on what a full-step graph contains besides the forward pass and logits."""
    sampler = runner.sampler
    guards = [
        *_guard_attributes(runner, _RUNNER_NAMES),
        *_guard_attributes(runner.model_state, _MODEL_STATE_NAMES),
        *_guard_attributes(runner.model, ["compute_logits", "embed_input_ids"]),
        *list_sampler_guards(sampler),
    ]
    for processor in (*sampler.logits_processors, sampler.thinking_budget_state):
        guards += _guard_attributes(processor, ["apply"])
    if runner.speculator:
        guards += _guard_attributes(runner, ["speculator", "rejection_sampler"])
        guards += _guard_attributes(runner.speculator, ["propose"])
        guards += _guard_methods(runner.rejection_sampler, ["__call__"])
    return guards


def list_forward_guards(runner: GPUModelRunner) -> list[Guard]:
    """Return guards on the call of the model, which vLLM makes in Python for a mixed batch."""
    return [*_guard_attributes(runner, ["model"]), *_guard_module_call(runner.model)]
