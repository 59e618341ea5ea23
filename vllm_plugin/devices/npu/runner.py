"""The NPU's model runner."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.utils import KVBlockZeroer

from vllm_plugin.compiler.compiled_model import CompiledModel
from vllm_plugin.devices.npu import int8_linear, new_blocks
from vllm_plugin.devices.npu.attention import BLOCK_SIZE
from vllm_plugin.devices.npu.cache_layout import split_pages
from vllm_plugin.devices.npu.graph_manager import NpuGraphManager
from vllm_plugin.devices.npu.graphs import NpuGraphs, capturing_graph
from vllm_plugin.devices.npu.latent_attention import NpuLatentAttention
from vllm_plugin.devices.npu.speculation import HostSeqLens, NpuSpeculator, map_padding_slots
from vllm_plugin.devices.npu.task_queue import format_setting_remedy, guard_phase
from vllm_plugin.patches import instance_overrides
from vllm_plugin.steps.recurrent_state import list_attention_groups
from vllm_plugin.steps.static_sampler import SamplerFeatures
from vllm_plugin.worker.runner import TorchModelRunner
from vllm_plugin.worker.torch_kernels.gumbel_noise import get_noise_device

# A larger batch hides the launches of a split step, which runs only the stages that it needs.
MAX_PENALTY_GRAPH_REQUESTS = 64
_FULL_GREEDY_SAMPLER = SamplerFeatures.PENALTIES | SamplerFeatures.LOGPROBS
_split_planes = partial(torch.unbind, dim=1)


class NpuModelRunner(TorchModelRunner):
    """Maps padding tokens to slots of block 0, the null block, which no request owns.

    vLLM uses the slot -1, but the NPU's KV write requires slots that are distinct and in range.
    """

    manager_class = NpuGraphManager
    cudagraph_manager: NpuGraphManager
    graphs: NpuGraphs

    def __init__(self, *args: Any, compiled_models: Sequence[CompiledModel]) -> None:
        super().__init__(*args)
        self._compiled_models = compiled_models
        self._padding_slots = torch.arange(BLOCK_SIZE, device=self.device)
        self._seq_lens = HostSeqLens(self.req_states.num_computed_tokens.gpu)
        if self.has_draft_model:
            NpuSpeculator.mix_into(self.speculator, self._seq_lens)

    @cached_property
    def main_stream(self) -> torch.Stream:
        """The stream that runs the model."""
        return torch.accelerator.current_stream(self.device)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        """Initialize the KV cache, and adapt the new block tables and graph manager to the NPU."""
        super().initialize_kv_cache(*args, **kwargs)
        split_pages(self)
        instance_overrides.override_dummy_slots(self, self._get_dummy_slots)
        manager = self.cudagraph_manager
        manager.device_graphs, manager.compiled_models = self.graphs, self._compiled_models
        manager.max_penalty_requests = MAX_PENALTY_GRAPH_REQUESTS
        manager.capture_draft_graphs = self._capture_draft_graphs if self.has_draft_model else None

    def _capture_draft_graphs(self) -> None:
        self.plan_draft_graphs()
        with self.draft_context():
            self.speculator.capture_graphs()

    def postprocess_sampled(self, *args: Any, **kwargs: Any) -> None:
        """Advance the requests. With speculation, start to copy their token counts to the host."""
        super().postprocess_sampled(*args, **kwargs)
        if self.speculator and capturing_graph.get() is None:
            self._seq_lens.start_copy()

    def free_states(self, scheduled: SchedulerOutput) -> None:
        """Also zero the step's new blocks. By now a KV connector has finished reading them."""
        super().free_states(scheduled)
        new_blocks.zero_new_slots(self, scheduled)

    def add_requests(self, scheduled: SchedulerOutput) -> None:
        """Add the new requests. With speculation, start to copy their token counts to the host."""
        super().add_requests(scheduled)
        if self.speculator and scheduled.scheduled_new_reqs:
            self._seq_lens.start_copy()

    def get_sampler_variants(self) -> Sequence[SamplerFeatures]:
        """Return five samplers: a stage costs passes over the logits even if no request uses it.

        Random sampling can be captured only if the device computes the Gumbel noise.
        """
        if get_noise_device(self.device) != self.device:
            return SamplerFeatures.GREEDY, _FULL_GREEDY_SAMPLER
        random = SamplerFeatures.GUMBEL_NOISE | SamplerFeatures.TEMPERATURE
        filtered = random | SamplerFeatures.FILTERS
        return SamplerFeatures.GREEDY, random, filtered, _FULL_GREEDY_SAMPLER, SamplerFeatures.ALL

    def map_slots(self, req_indices: Tensor, query_starts: Tensor, positions: Tensor) -> None:
        """Compute the requests' KV cache slots, and keep those of the padding rows."""
        slot_mappings = self.block_tables.slot_mappings[:, : len(positions)]
        if self.speculator:  # A draft's passes have overwritten the slots of the padding rows.
            super().map_slots(req_indices, query_starts, positions)
            map_padding_slots(slot_mappings, self.kv_cache_config.num_blocks)
            return
        previous = slot_mappings.clone()
        super().map_slots(req_indices, query_starts, positions)
        slot_mappings.copy_(previous.where(req_indices < 0, slot_mappings))

    def prepare_host_metadata(self) -> None:
        """With speculation, wait for the sequence lengths that the previous step has left."""
        if self.speculator:
            self._seq_lens.update_values(self.input_batch)
            values = self._seq_lens.values
            for group in list_attention_groups(self):
                lengths = group.get_metadata_builder().lengths
                lengths.kv_lengths = values + lengths.kv_lengths[len(values) :]

    def advance_host_metadata(self) -> None:
        """Advance the sequence lengths, which the NPU's attention reads from the host."""
        if self.speculator:
            self._seq_lens.start_copy()
            return
        for group in list_attention_groups(self):
            group.get_metadata_builder().lengths.advance()

    def refresh_derived_weights(self) -> None:
        """Recompute the derived scales of the int8 layers in place."""
        int8_linear.refresh_static_scales(self.model)

    @guard_phase("the self-check of full-step graphs", format_setting_remedy(whole_steps=False))
    def check_full_step_graphs(self) -> None:
        """Compare full-step graphs with fallback steps, and check that the NPU still works."""
        super().check_full_step_graphs()

    def release_graphs(self) -> None:
        """Release every graph and the device resources that it holds."""
        super().release_graphs()
        self.graphs.release()

    @torch.inference_mode()
    def recapture_model(self) -> None:
        """Capture again, and restore the KV blocks that dummy batches write but requests own."""
        num_tokens = self.compilation_config.max_cudagraph_capture_size
        # A standalone draft model adds a token for each request.
        num_blocks = cdiv(num_tokens * (2 if self.has_draft_model else 1), BLOCK_SIZE)
        split = NpuLatentAttention.split_cache if self.model_config.use_mla else _split_planes
        planes = [plane[:num_blocks] for cache in self.kv_caches for plane in split(cache)]
        copies = [plane.clone() for plane in planes]
        try:
            super().recapture_model()
        finally:
            for plane, copy in zip(planes, copies, strict=True):
                plane.copy_(copy)

    def prepare_attn(self, input_batch: InputBatch) -> tuple[tuple[Tensor, ...], Tensor]:
        """Return the block tables and slot mappings, with padding mapped to the null block."""
        block_tables, slots = super().prepare_attn(input_batch)
        if num_padding := slots.shape[1] - input_batch.num_tokens:
            slots[:, -num_padding:] = self._padding_slots[:num_padding]
        if self.speculator:
            self._seq_lens.update_values(input_batch)
        return block_tables, slots

    def _init_kv_zero_meta(self) -> None:
        """Give vLLM a zeroer without layers: `new_blocks.py` zeroes the blocks of any model."""
        self.kv_block_zeroer = KVBlockZeroer(self.device, [], [], {}, 0)

    def _get_dummy_slots(self, num_tokens: int) -> Tensor:
        """Return consecutive slots. Only warmup and capture exceed block 0, and undo the writes."""
        capacity = self.kv_cache_config.num_blocks * min(self.block_tables.block_sizes, default=1)
        slots = self.block_tables.slot_mappings[:, :num_tokens]
        return slots.copy_(torch.arange(num_tokens, device=self.device) % capacity)
