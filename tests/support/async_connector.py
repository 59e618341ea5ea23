"""A third-party KV connector, which copies tokens of the registered caches asynchronously."""

from dataclasses import dataclass, field

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)

# By prompt: each layer's entries for all its tokens but the last. In-process engines share it.
STORE = {}


@dataclass
class Transfers(KVConnectorMetadata):
    """By request id: the prompt and the block ids to load, and those to save."""

    loads: dict = field(default_factory=dict)
    saves: dict = field(default_factory=dict)


class AsyncTokenConnector(KVConnectorBase_V1):
    """Loads a stored prompt in a step before the request's first, as a decode instance does."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._block_size, self._loads = vllm_config.cache_config.block_size, {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_stored = tuple(request.prompt_token_ids) in STORE
        return (request.num_prompt_tokens - 1 - num_computed_tokens if is_stored else 0), is_stored

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            prompt = tuple(request.prompt_token_ids)
            self._loads[request.request_id] = prompt, blocks.get_block_ids()[0]

    def build_connector_meta(self, scheduler_output):
        transfers, self._loads = Transfers(self._loads), {}
        for request in scheduler_output.scheduled_new_reqs:
            if (prompt := tuple(request.prompt_token_ids)) not in STORE:
                transfers.saves[request.req_id] = prompt, request.block_ids[0]
        return transfers

    def register_kv_caches(self, kv_caches):
        self._caches = dict(kv_caches)

    def _get_index(self, prompt, block_ids, device):
        positions = torch.arange(len(prompt) - 1)
        blocks = torch.tensor(block_ids)[positions // self._block_size]
        return blocks.to(device), slice(None), (positions % self._block_size).to(device)

    def start_load_kv(self, forward_context, **kwargs):
        for prompt, block_ids in self._get_connector_metadata().loads.values():
            for name, cache in self._caches.items():
                index = self._get_index(prompt, block_ids, cache.device)
                cache[index] = STORE[prompt][name].to(cache.device)

    def wait_for_save(self):
        for prompt, block_ids in self._get_connector_metadata().saves.values():
            STORE[prompt] = {
                name: cache[self._get_index(prompt, block_ids, cache.device)].cpu()
                for name, cache in self._caches.items()
            }

    def get_finished(self, finished_req_ids):
        return None, set(self._get_connector_metadata().loads)

    def wait_for_layer_load(self, layer_name):
        """Do nothing: `start_load_kv` loads every layer."""

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        """Do nothing: `wait_for_save` saves every layer."""
