"""The warmup runs that vLLM's own warmup omits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from vllm.config import CUDAGraphMode
from vllm.utils.math_utils import cdiv
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.capture.addresses import check_input_addresses
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.log import logger
from vllm_plugin.patches import instance_overrides
from vllm_plugin.ranks import gather_stage_ranks


@contextmanager
def warm_up_around_capture(
    runner: GPUModelRunner, session: CompileSession, choose_size: Callable[[list[int]], int]
) -> Iterator[None]:
    """Run each cold range before the block's capture, and check the graphs' input addresses.

    Args:
        choose_size: Returns the one of a range's ascending token counts at which to run it.
    """
    if not session.models:
        yield
        return
    # Before capture nothing is padded, so each size runs in its own range. Capture cannot be
    # relied on to warm a range, because a device may run out of resources and skip a size.
    models = [model for model in session.models if model in session.traced_models]
    # A dummy batch runs the LoRA ops unless its number of adapters is 0.
    batches = {
        (choose_size(counts), int(bool(model.runs_lora)))
        for model in models
        for counts in model.get_cold_token_counts()
    }
    full_sizes = get_planned_sizes(runner.cudagraph_manager, CUDAGraphMode.FULL)
    # One eager step gives the addresses that full graphs must capture.
    batches.update((size, 0) for size in full_sizes[:1])
    # Data-parallel engines with KV caches of different sizes may have warmed different ranges.
    batches = batches.union(*gather_stage_ranks(batches))
    with check_input_addresses(runner.model) if full_sizes else nullcontext():
        for number, (size, lora_count) in enumerate(sorted(batches, reverse=True), 1):
            logger.info("Warming up with %d tokens (%d of %d).", size, number, len(batches))
            runner._dummy_run(size, skip_eplb=True, num_active_loras=lora_count)
        yield
    # Replaying each range's pieces once checks the addresses of their inputs.
    plans = [model.plan for model in session.models if model.plan]
    # A draft model adds tokens to a dummy batch after its padding, and they must fit too.
    speculation = runner.speculative_config
    num_draft_slots = speculation.max_num_new_slots_for_drafting if speculation else 0
    piecewise = [
        size
        for size in get_planned_sizes(runner.cudagraph_manager, CUDAGraphMode.PIECEWISE)
        if size + num_draft_slots * cdiv(size, runner.max_model_len) <= runner.max_num_tokens
    ]
    for size in {n for plan in plans for n in {plan.get_range(n): n for n in piecewise}.values()}:
        # Use the fewest requests: with one token each, the batch would replay a full graph.
        run_dummy_batch(runner, size, num_requests=cdiv(size, runner.max_model_len))


def get_planned_sizes(manager: CudaGraphManager, mode: CUDAGraphMode) -> list[int]:
    """Return the sizes that `manager` captures in `mode`, which may be fewer than the settings'."""
    return sorted({batch.num_tokens for batch in manager._capture_descs.get(mode, [])})


def run_dummy_batch(runner: GPUModelRunner, num_tokens: int, num_requests: int) -> None:
    """Run a dummy batch of `num_tokens` tokens, spread over `num_requests` requests."""
    with instance_overrides.limit_dummy_requests(runner, num_requests):
        runner._dummy_run(num_tokens, skip_eplb=True)
