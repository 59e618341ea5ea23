"""Change single objects that vLLM's model runner or scheduler owns. No class is modified.

Why: vLLM has no hook or parameter for any of these. Each function gives the details.
Delete when: each function's own condition holds.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np
from torch import Tensor

if TYPE_CHECKING:  # The scheduler imports this module, in a process that may have no worker.
    from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler


def replace_class(instance: object, subclass: type) -> None:
    """Make `instance` an instance of `subclass`, without calling `__init__`.

    Why: the runner constructs its graph manager, sampler and model state by class name, as the
    scheduler does its KV cache manager and each `SchedulerOutput`.
    Delete when: they have a factory method for each.
    """
    instance.__class__ = subclass


def override_dummy_slots(runner: GPUModelRunner, get_slots: Callable[[int], Tensor]) -> None:
    """Make a dummy batch take its slot mappings from `get_slots(num_tokens)`.

    Why: the runner constructs its block tables by class name.
    Delete when: it has a factory method for them.
    """
    runner.block_tables.get_dummy_slot_mappings = get_slots


def limit_dummy_requests(runner: GPUModelRunner, limit: int) -> AbstractContextManager[object]:
    """Make `runner._dummy_run` spread its tokens over at most `limit` requests, inside the block.

    Why: it uses as many requests as the runner allows.
    Delete when: it takes a request count.
    """
    return patch.object(runner, "max_num_reqs", limit)


def hide_lora_config(runner: GPUModelRunner) -> AbstractContextManager[object]:
    """Make `runner._dummy_run` select the graphs of a batch without adapters, inside the block.

    Why: with a `lora_config` it selects those with adapters, whatever its `num_active_loras` is.
    Delete when: it selects by that argument.
    """
    return patch.object(runner, "lora_config", None)


def override_lora_term(layer: Any, add_term: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Make a linear `layer` of vLLM with LoRA return `add_term(input, base_output)`.

    Why: its own hook, the punica wrapper, must add in place, and fusion rules match values.
    Delete when: a punica wrapper can return its result on any platform.
    """
    layer._apply_lora_to_output = add_term


def transform_logits(
    runner: GPUModelRunner, transform: Callable[[Tensor], Tensor]
) -> AbstractContextManager[object]:
    """Return a context in which fallback steps sample from `transform(logits)`.

    Why: `runner.sample` passes the logits straight to the sampler.
    Delete when: it has a hook between the two.
    """
    state, compute = runner.model_state, runner.model_state.compute_sample_logits
    return patch.object(state, "compute_sample_logits", lambda hidden: transform(compute(hidden)))


def set_top_k_top_p_warmup(registry: JitWarmupRegistry, is_enabled: bool) -> None:
    """Set whether the warmup of `registry` compiles vLLM's top-k and top-p kernels.

    Why: the runner registers them for any sampler, and they take 20 s to compile.
    Delete when: a sampler registers its own kernels.
    """
    from vllm.v1.sample.ops import topk_topp_triton

    if is_enabled:
        with registry.activate():
            topk_topp_triton.register_warmups()
    else:
        for kernel in (topk_topp_triton._levels_warmup, topk_topp_triton._filter_warmup):
            registry._registrations.pop(kernel, None)


def copy_sampler(
    sampler: Sampler,
    host_values: Mapping[object, Mapping[str, float]],
    buffers: Mapping[str, Tensor],
    processes_logits: bool,
) -> Sampler:
    """Return a shallow copy of `sampler` whose host arrays describe one request, at index 0.

    Why: the sampler selects its kernels from host arrays, and moves its parameters to another
    buffer whenever a request arrives. A graph needs fixed kernels and fixed addresses.
    Delete when: vLLM's sampler can be captured in a graph.

    Args:
        sampler: The runner's sampler.
        host_values: For `sampling_states` and each logits processor to keep, the request's values
            by attribute name.
        buffers: The device tensors for those attributes that are `UvaBackedTensor`s.
        processes_logits: Whether any stage modifies the logits before sampling.
    """
    copies = {state: copy.copy(state) for state in host_values}
    for state, values in host_values.items():
        for name, value in values.items():
            array = np.array([value])
            static = SimpleNamespace(np=array, gpu=buffers[name]) if name in buffers else array
            setattr(copies[state], name, static)
    result = copy.copy(sampler)
    result.needs_logits_processing = result.may_mask_logits = np.array([processes_logits])
    result.sampling_states = copies[sampler.sampling_states]
    result.sampling_states.draft_temperature = result.sampling_states.temperature
    # With a seed, vLLM does not use FlashInfer, whose random state is advanced by the host.
    result.sampling_states.seeds_set = np.array([True])
    result.thinking_budget_state = SimpleNamespace(apply=lambda logits, context: None)
    result.logits_processors = [copies[p] for p in sampler.logits_processors if p in copies]
    return result


def copy_rejection_sampler(original: RejectionSampler, sampler: Sampler) -> RejectionSampler:
    """Return a shallow copy of `original` that processes logits with `sampler`, a `copy_sampler`.

    Why: it takes the sampling parameters from the sampler that it was constructed with.
    Delete when: `copy_sampler` is deleted.
    """
    result = copy.copy(original)
    result.sampler = sampler
    return result
