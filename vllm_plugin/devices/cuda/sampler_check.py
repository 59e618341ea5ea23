"""A fused sampler with synthetic requests, to compile and check its kernels at start-up."""

from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from vllm_plugin.devices.cuda.kernels.sampler import lm_head
from vllm_plugin.devices.cuda.sampler import FusedSampler, supports_head_maxima
from vllm_plugin.log import logger
from vllm_plugin.ranks import gather_tp_ranks
from vllm_plugin.steps.logprobs import MAX_LOGPROBS, LogprobsBuffer
from vllm_plugin.worker.top_k_top_p import apply_top_k_top_p
from vllm_plugin.worker.torch_kernels import gumbel_noise, sampling

NUM_REQUESTS = 5
LOGPROBS_ATOL = 1e-3


def _list_request_options(top_ids: list[int]) -> list[dict[str, Any]]:
    """Return `NUM_REQUESTS` sets of options, for logits that are largest at `top_ids`.

    Each option decides its request's token: a filter does because the distribution is flat.
    """
    stop = {"min_tokens": 9, "stop_token_ids": top_ids[2:4]}
    bias = {"logit_bias": {top_ids[1]: 3, top_ids[9]: 1}}
    return [
        {"temperature": 0, "repetition_penalty": 2} | stop,
        {"temperature": 0, "presence_penalty": 1.5, "frequency_penalty": 1.5} | bias,
        {"temperature": 2, "top_k": 12, "top_p": 0.8},
        {"temperature": 2, "top_p": 0.05},
        {"temperature": 2, "min_p": 0.98, "allowed_token_ids": top_ids[5:]},
    ]


def _create_sampler(config: VllmConfig, device: torch.device) -> FusedSampler:
    model = config.model_config
    vocab_size = model.get_vocab_size()
    states = RequestState(NUM_REQUESTS, model.max_model_len, NUM_REQUESTS, 0, vocab_size, device)
    return FusedSampler.convert(Sampler(config, NUM_REQUESTS, vocab_size, device, states))


def _allocate_logits(config: VllmConfig, device: torch.device) -> Tensor:
    """Return logits with the dtype and the row stride that an LM head gives them."""
    model = config.model_config
    shape = NUM_REQUESTS, pad_vocab_size(vocab_size := model.get_vocab_size())
    return torch.empty(shape, dtype=model.head_dtype, device=device)[:, :vocab_size]


def launch_sampler_variants(config: VllmConfig, device: torch.device) -> None:
    """Launch each variant of the kernels on uninitialised tensors. Only for a compile-only mode."""
    sampler, logits = _create_sampler(config, device), _allocate_logits(config, device)
    inputs = InputBuffers(NUM_REQUESTS, NUM_REQUESTS, device)
    rows, logprobs = (inputs.positions,) * 2, LogprobsBuffer(NUM_REQUESTS, device)
    arguments = *rows, {"num_logprobs": inputs.seq_lens}, logprobs
    sampler.launch_kernels(logits, *arguments)
    sampler.launch_kernels(logits, *arguments, next_inputs=inputs)
    sampler.sample_scores(logits.float().contiguous(), *rows)
    if supports_head_maxima(logits):
        hidden = logits.new_empty(NUM_REQUESTS, config.model_config.get_hidden_size())
        weight = hidden[:1].expand(logits.stride(0), -1)
        logits, maxima = lm_head.compute_logits(hidden, weight, None, logits.shape[1])
        sampler.launch_kernels(logits, *arguments, next_inputs=inputs, maxima=maxima)


@torch.inference_mode()
def check_fused_sampler(config: VllmConfig, device: torch.device) -> str | None:
    """Return how the fused sampler fails on any tensor-parallel rank, or None. All must call it."""
    message = None
    try:
        _compare_with_host(_create_sampler(config, device), _allocate_logits(config, device))
    except Exception as error:
        logger.debug("The self-check of the fused sampler raised:", exc_info=error)
        message = f"{type(error).__name__}: {error}"
    return next(filter(None, gather_tp_ranks(message)), None)


def _compare_with_host(sampler: FusedSampler, logits: Tensor) -> None:
    """Raise an error unless both paths of `sampler` return the host's results."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(logits.shape, generator=generator) / 4
    # The largest logits are distinct in every dtype, so that their order is defined.
    top_ids = torch.randperm(logits.shape[1], generator=generator)[:MAX_LOGPROBS]
    values[:, top_ids] = 2.5 - torch.arange(MAX_LOGPROBS) / 64
    host_logits = logits.copy_(values).cpu().float()
    batch = _add_requests(sampler, top_ids.tolist())
    req_indices, host_indices, positions = batch.idx_mapping, batch.idx_mapping_np, batch.positions
    context = LogitsContext(
        expanded_idx_mapping=req_indices,
        idx_mapping=req_indices,
        idx_mapping_np=host_indices,
        expanded_local_pos=batch.expanded_local_pos,
        input_ids=batch.input_ids,
        pos=positions,
        seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
    )
    scores = sampler.apply_processors(logits, context)
    expected = _sample_on_host(sampler, scores.to("cpu", copy=True), positions.cpu())
    output = sampler(logits, batch)
    expected_ids = torch.cat((expected[:, None], top_ids.expand(NUM_REQUESTS, -1)), dim=1)
    token_ids, logprobs, ranks = output.logprobs_tensors[:3]
    comparisons = {
        "tokens": (output.sampled_token_ids[:, 0], expected),
        "tokens of float32 logits": (
            sampler.sample_scores(scores, req_indices, positions),
            expected,
        ),
        "logprob_token_ids": (token_ids, expected_ids),
        "logprobs": (logprobs, host_logits.log_softmax(1).gather(1, expected_ids)),
        "ranks": (ranks, (host_logits >= host_logits.gather(1, expected[:, None])).sum(1)),
    }
    for name, (actual, reference) in comparisons.items():
        if not (actual.cpu() - reference).abs().max() <= LOGPROBS_ATOL:  # NaN fails.
            raise ValueError(f"{name}: expected {reference.tolist()}, got {actual.tolist()}")


def _add_requests(sampler: FusedSampler, top_ids: list[int]) -> InputBatch:
    """Add requests with `top_ids[0]` as their prompt and `top_ids[1]` as their output so far."""
    states = sampler.req_states
    for number, options in enumerate(_list_request_options(top_ids)):
        states.add_request(str(number), 1, top_ids[:2], num_computed_tokens=1, max_tokens=16)
        params = SamplingParams(**options, seed=number - 2**40, logprobs=MAX_LOGPROBS)
        sampler.add_request(states.req_id_to_index[str(number)], params)
    states.apply_staged_writes()
    sampler.apply_staged_writes()
    inputs = InputBuffers(NUM_REQUESTS, NUM_REQUESTS, states.device)
    batch = InputBatch.make_dummy(NUM_REQUESTS, NUM_REQUESTS, inputs)
    batch.positions.fill_(1)
    return batch


def _sample_on_host(sampler: Sampler, scores: Tensor, positions: Tensor) -> Tensor:
    """Return vLLM's tokens for `scores`, which this modifies. Row i belongs to request index i."""
    states, (num_rows, vocab_size) = sampler.sampling_states, scores.shape
    rows, temperature = torch.arange(num_rows), states.temperature.cpu
    sampling.apply_temperature(scores, vocab_size, rows, temperature, vocab_size)
    sampling.apply_min_p(scores, vocab_size, rows, states.min_p.cpu, vocab_size)
    scores = apply_top_k_top_p(scores, states.top_k.cpu, states.top_p.cpu)
    hash_states = gumbel_noise.compute_hash_states(states.seeds.cpu, positions)
    noise = gumbel_noise.generate_gumbel_noise(hash_states, vocab_size)
    return sampling.compute_argmax(scores + noise * (temperature != 0)[:, None])
