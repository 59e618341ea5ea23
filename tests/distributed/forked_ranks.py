"""Run a function on several ranks over gloo, without an engine."""

import multiprocessing
import time

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state

from vllm_plugin import ranks

# Far longer than any of these tests, and far shorter than gloo's own timeout.
TEST_TIMEOUT_SECONDS = 280


def run_ranks(run_rank, directory, tp_size, pp_size=1, dp_size=1):
    """Fork the ranks. Return each one's result or error as text, or None if it has exited."""
    world_size = tp_size * pp_size * dp_size

    def run_process(rank):
        ranks.FAILURE_TIMEOUT_SECONDS = 5
        with set_current_vllm_config(config := VllmConfig()):
            store = f"file://{directory}/store"
            parallel_state.init_distributed_environment(world_size, rank, store, rank, "gloo")
            config.parallel_config.data_parallel_size = dp_size
            parallel_state.initialize_model_parallel(tp_size, pp_size, backend="gloo")
        try:
            result = run_rank(rank)
        except Exception as error:
            result = error
        (directory / str(rank)).write_text(repr(result))

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run_process, args=[i]) for i in range(world_size)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + TEST_TIMEOUT_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
    assert time.monotonic() < deadline
    paths = (directory / str(rank) for rank in range(len(processes)))
    return [path.read_text() if path.exists() else None for path in paths]
