"""vLLM's V2 model runner, which loads each batch's adapters and survives one that is damaged."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.lora.layers import LoRAMappingType
from vllm.lora.request import LoRARequest
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.lora_utils import NO_LORA_ID, LoraState
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.log import logger
from vllm_plugin.lora import layers, runs_on_plugin_ops
from vllm_plugin.lora.batch import LoraBatch
from vllm_plugin.lora.loading import CheckedLoraManager
from vllm_plugin.ops.lora import NO_SLOT
from vllm_plugin.patches import instance_overrides
from vllm_plugin.patches.lora_requests import AdapterErrorOutput


class _LoraState(LoraState):
    """The adapter of each request, without the Python tuple per token that vLLM's kernels need."""

    def make_lora_inputs(self, *args: Any, **options: Any) -> tuple[Any, ...]:
        """Return empty arguments for `_set_active_loras`."""
        return (), (), set()


@dataclass
class _AsyncAdapterErrorOutput(AsyncModelRunnerOutput):
    output: AsyncModelRunnerOutput
    errors: dict[str, str]

    def get_output(self) -> AdapterErrorOutput:
        """Wait for the step, and return its output with the errors."""
        return AdapterErrorOutput.wrap_output(self.output.get_output(), self.errors)

    def get_kv_connector_output(self) -> Any:
        """Return the step's own."""
        return self.output.get_kv_connector_output()


class LoraRunner(GPUModelRunner):
    """Gives the layers each batch's adapter slots. Without `lora_config` it changes nothing.

    Attributes:
        lora_batch: The slots, or None without LoRA or if vLLM's kernels compute it.
    """

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.lora_batch: LoraBatch | None = None
        self._adapter_errors: dict[str, str] = {}
        if runs_on_plugin_ops(config):
            self.lora_batch = LoraBatch(self.max_num_tokens, device)
            self.lora_state = _LoraState(self.max_num_reqs)
            # No kernel is specialised on the number of adapters.
            self.lora_capture_cases = [0, config.lora_config.max_loras + 1]

    def load_lora_model(
        self, model: nn.Module, vllm_config: VllmConfig, device: torch.device
    ) -> nn.Module:
        """Return `model` with its LoRA layers."""
        model = super().load_lora_model(model, vllm_config, device)
        instance_overrides.replace_class(self.lora_manager, CheckedLoraManager)
        if self.lora_batch:
            layers.convert_layers(model.lora_manager.modules, self.lora_batch)
        return model

    def count_active_loras(self, request_ids: Iterable[str]) -> int:
        """Return the `num_active_loras` of the graphs for a batch of `request_ids`."""
        has_adapters = not self.lora_state.lora_requests.keys().isdisjoint(request_ids)
        return self.lora_capture_cases[-1] if has_adapters else 0

    def select_lora_case(self, num_active_loras: int) -> None:
        """Make a dummy batch or a capture run the LoRA ops, unless `num_active_loras` is 0."""
        if self.lora_batch:
            self.lora_batch.is_active = num_active_loras > 0

    def prepare_inputs(self, *args: Any, **options: Any) -> InputBatch:
        """Prepare the inputs of a step, and move its adapters to their slots."""
        batch = super().prepare_inputs(*args, **options)
        if self.lora_config:
            lora_requests = self.lora_state.get_activate_loras(batch.req_ids)
            self._activate_adapters(lora_requests, batch)
            if self.lora_batch:
                # The step's graph was selected before any adapter could fail to load.
                self.lora_batch.is_active = bool(lora_requests)
                self._load_slots(self.lora_batch, batch)
        return batch

    def attach_adapter_errors(self, output: Any) -> Any:
        """Return the `output` of a step, with the errors of the adapters that it could not load."""
        if not self._adapter_errors:
            return output
        errors, self._adapter_errors = self._adapter_errors, {}
        if isinstance(output, AsyncModelRunnerOutput):
            return _AsyncAdapterErrorOutput(output, errors)
        return AdapterErrorOutput.wrap_output(output, errors)

    def maybe_setup_dummy_loras(self, *args: Any, **options: Any) -> AbstractContextManager[Any]:
        """Keep the loaded adapters: the plugin's ops warm up and are captured without any."""
        return (
            nullcontext() if self.lora_batch else super().maybe_setup_dummy_loras(*args, **options)
        )

    @contextmanager
    def maybe_select_dummy_loras(
        self,
        lora_config: Any,
        num_scheduled_tokens: np.ndarray,
        mapping_type: LoRAMappingType = LoRAMappingType.LANGUAGE,
        num_sampled_tokens: np.ndarray | None = None,
        num_active_loras: int = 0,
    ) -> Iterator[None]:
        """Select the LoRA case of the dummy batch in the block."""
        if self.lora_batch:
            self.select_lora_case(num_active_loras)
            yield
            return
        rest = mapping_type, num_sampled_tokens, num_active_loras
        with super().maybe_select_dummy_loras(lora_config, num_scheduled_tokens, *rest):
            yield

    def _dummy_run(self, *args: Any, **options: Any) -> Any:
        """Run a dummy batch, which takes the base model's graphs if `num_active_loras` is 0."""
        is_base = self.lora_batch and options.get("num_active_loras") == 0
        with instance_overrides.hide_lora_config(self) if is_base else nullcontext():
            return super()._dummy_run(*args, **options)

    def _set_active_loras(self, *args: Any, **options: Any) -> None:
        if not self.lora_batch:
            super()._set_active_loras(*args, **options)

    def _activate_adapters(self, lora_requests: set[LoRARequest], batch: InputBatch) -> None:
        """Load `lora_requests` into slots. The requests of one that fails lose their adapter."""
        slot_ids = self.model.lora_manager.lora_index_to_id
        # Those that have a slot go first, so that the others do not evict them.
        for adapter in sorted(
            lora_requests, key=lambda r: (r.adapter_id not in slot_ids, r.adapter_id)
        ):
            try:
                self.lora_manager.add_adapter(adapter)
            except Exception as error:
                # Only the output of the last stage's sampler can report it.
                if self.use_pp or self.is_pooling_model:
                    raise
                self._fail_requests(adapter, str(error), batch)

    def _fail_requests(self, adapter: LoRARequest, message: str, batch: InputBatch) -> None:
        logger.error("Failing the requests for a LoRA adapter. %s", message)
        state = self.lora_state
        for request_id, req_index in zip(batch.req_ids, batch.idx_mapping_np, strict=True):
            if state.lora_requests.get(request_id) == adapter:
                self._adapter_errors[request_id] = message
                state.remove_request(request_id)
                state.lora_ids[req_index] = NO_LORA_ID

    def _load_slots(self, lora_batch: LoraBatch, batch: InputBatch) -> None:
        token_slots = logit_slots = np.empty(0, np.int32)
        if lora_batch.is_active:
            slot_ids = self.model.lora_manager.lora_index_to_id
            slots_by_id = {lora_id: slot for slot, lora_id in enumerate(slot_ids)}
            lora_ids = self.lora_state.lora_ids[batch.idx_mapping_np].tolist()
            slots = np.array([slots_by_id[i] if i else NO_SLOT for i in lora_ids], np.int32)
            token_slots = slots.repeat(batch.num_scheduled_tokens)
            logit_slots = slots.repeat(np.diff(batch.cu_num_logits_np))
        lora_batch.token_slots.load_slots(token_slots)
        lora_batch.logit_slots.load_slots(logit_slots)
