"""Compile and load the Triton kernels that vLLM would compile late or on a request."""

from functools import partial

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs

from vllm_plugin.devices.cuda import parallel_compile
from vllm_plugin.devices.cuda.sampler import FusedSampler, get_config_fallback_reason
from vllm_plugin.devices.cuda.sampler_check import launch_sampler_variants
from vllm_plugin.devices.cuda.speculation_warmup import launch_speculation_variants
from vllm_plugin.report import Report
from vllm_plugin.steps.logprobs import MAX_LOGPROBS
from vllm_plugin.worker.warmup import run_dummy_batch


def start_sampler_compilation(config: VllmConfig, report: Report) -> None:
    """Start compiling the sampler's largest kernels in the background, while the model loads."""
    if (
        config.model_config.runner_type == "pooling"
        or parallel_compile.get_compile_thread_count() == 1
    ):
        return
    if get_config_fallback_reason(config) is None:
        device = torch.device(config.device_config.device_type)
        launch_kernels = partial(launch_sampler_variants, config, device)
        parallel_compile.compile_launches_in_background(launch_kernels, report)
    elif config.kernel_config.enable_jit_warmup:
        _start_top_k_top_p_compilation(config, report)


def _start_top_k_top_p_compilation(config: VllmConfig, report: Report) -> None:
    """Start on vLLM's kernels, which take longer to compile than all others together.

    vLLM's warmup requests them before capture, even if FlashInfer samples, and so waits for them.
    """
    if not topk_topp_triton.is_supported(config.model_config.get_vocab_size()):
        return
    registry = JitWarmupRegistry(config)
    with registry.activate():
        topk_topp_triton.register_warmups()
    dispatchers = list(registry._registrations)

    def submit_compilations() -> None:
        # `registry.warmup` would wait for the compilations.
        for dispatcher in dispatchers:
            for key in dispatcher.get_warmup_keys(vllm_config=config):
                dispatcher.compile(key)

    kernels = [dispatcher.kernel for dispatcher in dispatchers]
    parallel_compile.compile_in_background(kernels, submit_compilations, report)


def warm_up_attention(runner: GPUModelRunner) -> None:
    """Run a dummy batch for each specialisation of vLLM's Triton attention.

    Triton specialises on whether a count is 1, a multiple of 16, or neither. The attention kernel
    also has variants for decode, for short queries and for long queries.
    """
    for num_reqs in (1, 2, 16):
        if num_reqs <= min(runner.max_num_reqs, runner.max_num_tokens):
            for query_length in (1, 2, 64):
                num_tokens = min(query_length * num_reqs, runner.max_num_tokens)
                run_dummy_batch(runner, num_tokens, num_reqs)


@torch.inference_mode()
def warm_up_checkpoint_export(config: VllmConfig) -> None:
    """Build the kernel with which Gated DeltaNet layers store a state in the prefix cache."""
    for layer in config.compilation_config.static_forward_context.values():
        # An `isinstance` check would import the layer's kernels for every model.
        if hasattr(layer, "warm_up_checkpoint_export"):
            layer.warm_up_checkpoint_export()


@torch.inference_mode()
def warm_up_sampling(runner: GPUModelRunner, report: Report) -> None:
    """Compile and load the variants of vLLM's sampling kernels that only some requests launch."""
    _, hidden_states = runner._dummy_run(1, skip_eplb=True)
    logits = runner.model.compute_logits(hidden_states)
    with parallel_compile.compile_only(report):
        launch_sampling_variants(runner, logits)
        launch_speculation_variants(runner, hidden_states)
    launch_sampling_variants(runner, logits)  # Only a launch loads a variant onto the GPU.
    launch_speculation_variants(runner, hidden_states)


def launch_sampling_variants(runner: GPUModelRunner, logits: torch.Tensor) -> None:
    """Launch those variants for one row of `logits`. This overwrites the request at index 0."""
    launch_logprobs_variants(logits, runner.model_config)
    if isinstance(runner.sampler, FusedSampler) or runner.rejection_sampler is not None:
        _launch_processor_variants(runner, logits)


def launch_logprobs_variants(logits: torch.Tensor, model: ModelConfig) -> None:
    """Launch the logprobs kernel, which has a variant per power of two of `logprobs`."""
    max_logprobs = model.get_vocab_size() if model.max_logprobs < 0 else model.max_logprobs
    for num_logprobs in {*range(min(max_logprobs, MAX_LOGPROBS) + 1), max_logprobs}:
        token_ids = torch.zeros(1, num_logprobs + 1, dtype=torch.int64, device=logits.device)
        compute_token_logprobs(logits, token_ids)
        if model.logprobs_mode == "processed_logprobs":
            compute_token_logprobs(logits.float(), token_ids)


def _launch_processor_variants(runner: GPUModelRunner, logits: torch.Tensor) -> None:
    """Sample `logits` with a thinking budget, and with `min_tokens` beside structured output."""
    grammar = StructuredOutputsParams(json_object=True)
    params = SamplingParams(
        min_tokens=1,
        stop_token_ids=[0],
        structured_outputs=grammar,
        thinking_token_budget=1,
        seed=0,
    )
    runner.sampler.add_request(0, params)
    runner.sampler.apply_staged_writes()
    runner.sampler(logits, InputBatch.make_dummy(1, 1, runner.input_buffers))
