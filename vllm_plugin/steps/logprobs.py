"""The log-probabilities of full steps: their device buffer, and their form in the output."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_plugin.steps.multi_step import HostOutput

# The largest `top_logprobs` that the OpenAI API accepts.
MAX_LOGPROBS = 20
_WIDTH = 1 + MAX_LOGPROBS


def fits_logprobs_buffer(sampler: Sampler, req_indices: np.ndarray) -> bool:
    """Return whether a `LogprobsBuffer` holds what the requests at `req_indices` ask for."""
    if (dimensions := sampler.get_logprobs_dims(req_indices)) is None:
        return True
    num_logprobs, num_token_ids = dimensions
    is_raw = sampler.logprobs_mode == "raw_logprobs"
    return is_raw and num_logprobs <= MAX_LOGPROBS and not num_token_ids


class LogprobsBuffer:
    """One step's log-probabilities by batch row, in one allocation that costs one copy to the host.

    Attributes:
        token_ids: int32 `[rows, 1 + MAX_LOGPROBS]`: the sampled token, then the most likely ones.
        values: Their float32 log-probabilities.
        ranks: The int32 rank of each sampled token.
    """

    def __init__(self, num_rows: int, device: torch.device) -> None:
        self._packed = torch.zeros(num_rows, 2 * _WIDTH + 1, dtype=torch.int32, device=device)
        self.token_ids = self._packed[:, :_WIDTH]
        self.values = self._packed[:, _WIDTH:-1].view(torch.float32)
        self.ranks = self._packed[:, -1]

    def get_tensors(self, num_rows: int, num_logprobs: int) -> LogprobsTensors:
        """Return views of the first `num_rows` rows, for `num_logprobs` most likely tokens."""
        entries = slice(num_rows), slice(1 + num_logprobs)
        return LogprobsTensors(self.token_ids[entries], self.values[entries], self.ranks[:num_rows])

    def create_host_output(self, num_logprobs: int) -> HostOutput:
        """Return the output that reports the sampled token and the `num_logprobs` most likely."""
        return HostOutput(self._packed, partial(_store_packed, 1 + num_logprobs))


def _store_packed(width: int, output: ModelRunnerOutput, packed: np.ndarray) -> None:
    token_ids, values = packed[..., :width], packed[..., _WIDTH : _WIDTH + width].view(np.float32)
    output.logprobs = _group_by_request(token_ids, values, packed[..., -1])


def _group_by_request(*arrays: np.ndarray) -> LogprobsLists:
    """Return vLLM's record for the token IDs, values and ranks, each indexed by step and row."""
    num_steps, num_rows = arrays[0].shape[:2]
    fields = [array.swapaxes(0, 1).reshape(-1, *array.shape[2:]) for array in arrays]
    return LogprobsLists(*fields, list(range(0, num_steps * num_rows + 1, num_steps)))


def merge_logprobs(outputs: Sequence[ModelRunnerOutput]) -> LogprobsLists | None:
    """Return the log-probabilities of consecutive fallback steps of one batch, if it has any."""
    if outputs[0].logprobs is None:
        return None
    fields = zip(*(output.logprobs[:3] for output in outputs), strict=True)
    return _group_by_request(*map(np.stack, fields))
