"""Compile vLLM's small Triton kernels in parallel, by running their callers without any launch.

vLLM's own warmup compiles each at its first launch, one after another. It still runs afterwards, so
a kernel that a dry run misses costs only time.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.warmup import preserve_serving_state, warmup_kernels

from vllm_plugin.devices.cuda import jit_warmup, parallel_compile
from vllm_plugin.devices.cuda.moe import run_vllm_experts
from vllm_plugin.log import logger
from vllm_plugin.ops.moe_layer import get_backend_name
from vllm_plugin.patches.triton_launch import zero_new_tensors
from vllm_plugin.patches.vllm_warmup import limit_warmup_requests
from vllm_plugin.steps.eligibility import get_full_step_fallback_reason
from vllm_plugin.worker.worker import SpliceWorker

# The smallest count that Triton specialises as it does the default `max_num_seqs`.
MAX_REQUESTS = 16


def is_supported(worker: SpliceWorker) -> bool:
    """Return whether the model is compiled, and no feature reads a step's results on the host.

    A dry run ignores errors, so on several ranks it could skip a collective on one of them.
    """
    return (
        bool(worker.session.models)
        and worker.parallel_config.tensor_parallel_size == 1
        and worker.session.kernels.compile_only is not None
        and worker.vllm_config.kernel_config.enable_jit_warmup
        and get_full_step_fallback_reason(worker.vllm_config) is None
        and worker.speculative_config is None
    )


@contextmanager
def _enter_dry_run() -> Iterator[None]:
    """Make unwritten outputs valid indices, and leave any error for the real run to raise."""
    try:
        with torch.inference_mode(), zero_new_tensors():
            yield
    except Exception:
        logger.debug("A dry run raised:", exc_info=True)


def start_sampler_kernels(worker: SpliceWorker) -> None:
    """Start compiling the sampling kernels of the profiling run, and return without waiting."""
    runner = worker.model_runner
    shape = min(MAX_REQUESTS, runner.max_num_reqs), worker.model_config.get_hidden_size()

    def run_sampler() -> None:
        with _enter_dry_run():
            hidden_states = torch.zeros(shape, dtype=runner.dtype, device=runner.device)
            runner._dummy_sampler_run(hidden_states)
            logits = runner.model.compute_logits(hidden_states[:1])
            jit_warmup.launch_sampling_variants(runner, logits)
        # That run leaves requests with every feature, and the next expects them to have none.
        for req_index in range(shape[0]):
            runner.sampler.add_request(req_index, SamplingParams(temperature=0))
        runner.sampler.apply_staged_writes()

    parallel_compile.compile_launches_in_background(run_sampler, worker.report)


def list_expert_token_counts(max_tokens: int) -> list[int]:
    """Return token counts that reach each variant of vLLM's Triton MoE kernel.

    vLLM has a tiling for each power of two and each midpoint between two. Triton then specialises
    on whether sizes that grow with the count are multiples of 16.
    """
    ends = {min(factor << shift, max_tokens) for shift in range(4, 20) for factor in (1, 3)}
    return sorted({count for end in ends for count in range(max(end - 15, 1), end + 1)})


def compile_expert_kernels(worker: SpliceWorker) -> None:
    """Compile vLLM's Triton MoE kernel for any batch. Its own warmup leaves most variants out."""
    config, layers = worker.vllm_config, worker.compilation_config.static_forward_context.values()
    parallel = worker.parallel_config
    # With these, a layer runs collectives.
    is_distributed = parallel.enable_expert_parallel or parallel.data_parallel_size > 1
    is_enabled = worker.session.kernels.compile_only and config.kernel_config.enable_jit_warmup
    if is_distributed or not is_enabled:
        return
    distinct_layers = {
        (layer.moe_config.hidden_dim, layer.router.global_num_experts): layer
        for layer in layers
        if hasattr(layer, "routed_experts") and get_backend_name(layer) == "TRITON"
    }
    counts = list_expert_token_counts(config.scheduler_config.max_num_batched_tokens)
    with parallel_compile.compile_only(worker.report), _enter_dry_run():
        for (width, expert_count), layer in distinct_layers.items():
            x = torch.zeros(
                counts[-1], width, dtype=layer.moe_config.in_dtype, device=worker.device
            )
            logits = x.new_zeros(len(x), expert_count, dtype=layer.moe_config.router_logits_dtype)
            for count in counts:
                run_vllm_experts(config, layer, x[:count], logits[:count])


def compile_step_kernels(worker: SpliceWorker) -> None:
    """Compile the kernels that prepare a step's inputs and process its outputs."""
    runner, session = worker.model_runner, worker.session
    session.is_compile_only = True
    with (
        parallel_compile.compile_only(worker.report),
        _enter_dry_run(),
        preserve_serving_state(runner),
        limit_warmup_requests(worker.vllm_config, MAX_REQUESTS),
    ):
        warmup_kernels(runner, worker.execute_model, worker.sample_tokens)
    session.is_compile_only = False
