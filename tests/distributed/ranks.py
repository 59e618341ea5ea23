"""Workers whose last rank differs from the others."""

import pytest

from tests.support.engines import create_prompts, generate_tokens
from tests.support.servers import wait_until
from vllm_plugin.devices.cpu import kernels, native
from vllm_plugin.devices.cpu.worker import CpuWorker


class PortableIsaWorker(CpuWorker):
    """Every rank but the first uses the portable kernels, which have lower token limits."""

    def load_model(self, **options):
        """Select this rank's instruction set, and load the model."""
        if self.rank:
            native.set_active_isa("portable")
        super().load_model(**options)


class IncorrectKernelWorker(CpuWorker):
    """The last rank's `silu_mul` kernel is incorrect."""

    def load_model(self, **options):
        """Replace the kernel on the last rank, and load the model."""
        if self.rank == self.parallel_config.world_size - 1:
            original = kernels.silu_mul
            kernels.silu_mul = lambda x: 2 * original(x)
        super().load_model(**options)


def assert_fails_for_a_dead_rank(llm, log):
    """Assert that generation raises, and that vLLM logs the terminated worker."""
    # The error type depends on whether vLLM's monitor has shut the executor down yet.
    with pytest.raises((RuntimeError, AssertionError)):
        generate_tokens(llm, create_prompts(3), 3)
    wait_until(lambda: "died unexpectedly" in log.text)
