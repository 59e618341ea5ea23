"""Why a step falls back to vLLM's own code instead of replaying a full-step graph.

These checks need the loaded model. `eligibility.py` has those of the configuration.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.models.interfaces import supports_realtime
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.utils import AttentionGroup

from vllm_plugin.capture.host_reads import synchronizes_device
from vllm_plugin.steps import guards
from vllm_plugin.steps.recurrent_state import TorchHybridModelState, list_attention_groups

# Logit bias, penalties and bad words. A package can add more through an entry point.
NUM_BUILT_IN_PROCESSORS = 3
# Of the hybrid models, the feature table admits only those with Gated DeltaNet layers.
KNOWN_MODEL_STATES = DefaultModelState, MambaHybridModelState, TorchHybridModelState


class FallbackReason(enum.StrEnum):
    """The cause of a fallback step. The values are public, as keys of `steps.ordinary`."""

    PREFILL = "a prefill"
    BATCH_SIZE = "a batch size without a graph"
    LOGPROBS = "log-probabilities"
    SPECULATIVE_SAMPLING = "sampling that a speculative step does not capture"
    SPECULATION = "speculative decoding"
    MODEL_STATE = "a model with state of its own"
    LOGITS_PROCESSORS = "custom logits processors"
    ATTENTION_METADATA = "attention that the host plans for each step"
    LOGITS_HOOKS = "hooks on the logits"
    LOGITS_USE_HOST = "logits that the host helps to compute"
    EMBEDDING_USES_HOST = "token embeddings that the host helps to compute"
    DISABLED = "whole_steps set to false"
    NO_GRAPHS = "no graphs"
    SELF_CHECK_RUNNING = "the self-check"
    SELF_CHECK_FAILED = "a failed self-check"
    CHANGED_CODE = "a model or sampler that was changed"


def get_model_fallback_reason(runner: GPUModelRunner) -> FallbackReason | None:
    """Return why the loaded model needs the host between decode steps, or None."""
    if type(runner.model_state) not in KNOWN_MODEL_STATES:
        return FallbackReason.MODEL_STATE
    if supports_realtime(runner.model):  # Its decode steps take audio embeddings too.
        return FallbackReason.EMBEDDING_USES_HOST
    if len(runner.sampler.logits_processors) > NUM_BUILT_IN_PROCESSORS:
        return FallbackReason.LOGITS_PROCESSORS
    if not all(map(can_update_on_device, list_attention_groups(runner))):
        return FallbackReason.ATTENTION_METADATA
    return None


def can_update_on_device(group: AttentionGroup) -> bool:
    """Return whether a graph can update the attention metadata of `group` for the next step.

    vLLM declares this for draft models. A builder that only overrides `build` inherits the
    declaration, although the inherited update does not cover what it adds.
    """
    methods = {"build", "update_draft_decode_metadata"}
    builder_class = next(
        cls for cls in type(group.get_metadata_builder()).__mro__ if methods & vars(cls).keys()
    )
    return (
        "update_draft_decode_metadata" in vars(builder_class)
        and group.supports_draft_decode_metadata_update
    )


class _HostUseDetector(TorchDispatchMode):
    """Sets `uses_host` if an op synchronizes the device or takes data from the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type, self.uses_host = device.type, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **kwargs or {})
        tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, results)))
        is_literal = op is torch.ops.aten.lift_fresh.default
        self.uses_host |= (
            synchronizes_device(op, args, kwargs or {})
            # It copies a list of indices or a scalar value from the host.
            or "index_put" in op.__name__
            or any(t.dim() and (is_literal or t.device.type != self._device_type) for t in tensors)
        )
        return results


def _trace_call(
    device: torch.device, function: Callable[..., object], *args: object
) -> tuple[list[guards.Guard], bool]:
    """Call `function`. Return guards on what it reads of modules, and whether it uses the host."""
    with guards.trace_module_reads() as module_guards, _HostUseDetector(device) as detector:
        function(*args)
    return module_guards, detector.uses_host


def inspect_model_calls(runner: GPUModelRunner) -> tuple[FallbackReason | None, list[guards.Guard]]:
    """Return why the model's other methods cannot be captured, or None, and guards on their reads.

    vLLM never captures `compute_logits` or a multimodal model's `embed_input_ids`, so a model is
    free to use the host there.
    """
    _, hidden_states = runner._dummy_run(1, skip_eplb=True)
    state, device = runner.model_state, runner.device
    logits_guards, uses_host = _trace_call(device, state.compute_sample_logits, hidden_states)
    if guards.has_hooks(logits_guards):
        return FallbackReason.LOGITS_HOOKS, []
    if uses_host or not runner.supports_mm_inputs:
        return FallbackReason.LOGITS_USE_HOST if uses_host else None, logits_guards
    input_ids = runner.input_buffers.input_ids[:1]
    embedding_guards, uses_host = _trace_call(device, state.dummy_inputs_embeds, 1, input_ids)
    if uses_host or guards.has_hooks(embedding_guards):
        return FallbackReason.EMBEDDING_USES_HOST, []
    return None, logits_guards + embedding_guards
