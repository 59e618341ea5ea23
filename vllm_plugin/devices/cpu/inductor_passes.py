"""The post-grad pass manager that Inductor runs on the CPU."""

from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.utility.post_cleanup import PostCleanupPass
from vllm.config import VllmConfig


class CpuPassManager(PostGradPassManager):
    """vLLM's Inductor passes without `FixFunctionalizationPass`, which looks up CUDA ops."""

    def configure(self, config: VllmConfig) -> None:
        """Create vLLM's passes, with a second cleanup pass as the last one."""
        super().configure(config)
        self.fix_functionalization = PostCleanupPass(config)
