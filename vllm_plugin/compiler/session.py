"""The state of one worker's compilation."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING

from vllm.config import VllmConfig

from vllm_plugin.capture.device import GraphDevice
from vllm_plugin.compiler import inductor
from vllm_plugin.compiler.cache import location
from vllm_plugin.compiler.cache.code import CodeFiles
from vllm_plugin.compiler.cache.store import Store
from vllm_plugin.compiler.self_check import SelfCheck
from vllm_plugin.compiler.tuning.selector import KernelSelector
from vllm_plugin.compiler.tuning.tiling_table import TilingTable
from vllm_plugin.config import get_resolved_settings
from vllm_plugin.fusion.pass_manager import FusionPassManager
from vllm_plugin.fusion.rewrite import Target
from vllm_plugin.fusion.rule_registry import load_rules
from vllm_plugin.lora.batch import LoraBatch
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.ranks import gather_all_ranks, intersect_kernel_sets
from vllm_plugin.report import Report

if TYPE_CHECKING:
    from vllm_plugin.compiler.compiled_model import CompiledModel


class CompileSession:
    """Holds all compilation state of a worker, from its construction to its shutdown.

    A worker has a session in vLLM's own pipeline too, where `enable_compiler` is never called.

    Args:
        create_kernel_set: Returns the device's kernels. It is called once the device is open.
        store: The compile cache. None opens the one that `config` names.

    Attributes:
        hooks: The patches and hooks that stay installed until the worker shuts down.
        models: One for each module that vLLM constructed for compilation.
        traced_models: Those of `models` that have been called, in the order of their first calls.
        lora_batch: The adapters of the current batch, if the plugin's ops compute LoRA.
        is_ready: Whether warmup has ended.
        is_compile_only: Whether a call of a model only traces and compiles it, and returns zeros.
    """

    def __init__(
        self,
        config: VllmConfig,
        report: Report,
        create_kernel_set: Callable[[], KernelSet],
        store: Store | None = None,
    ) -> None:
        self.config = config
        self.report = report
        self.hooks = ExitStack()
        self.store = store or self.hooks.enter_context(
            location.open_store(config.compilation_config)
        )
        self.models: list[CompiledModel] = []
        self.traced_models: list[CompiledModel] = []
        self.lora_batch: LoraBatch | None = None
        self.is_ready = False
        self.is_compile_only = False
        self._create_kernel_set = create_kernel_set
        self._tilings = TilingTable()

    @cached_property
    def kernels(self) -> KernelSet:
        """This rank's kernels."""
        return self._tilings.wrap_kernels(self._create_kernel_set())

    @cached_property
    def self_check(self) -> SelfCheck:
        """The self-check of `kernels`, which holds the ops that it has disabled."""
        return SelfCheck(self.kernels)

    def enable_compiler(self, graphs: GraphDevice, device_name: str) -> None:
        """Create the fusion passes, kernel selector and code cache. Every rank must call this."""
        compilation, kernels = self.config.compilation_config, intersect_kernel_sets(self.kernels)
        disabled_rules = get_resolved_settings(self.config).disabled_rules
        self.graphs = graphs
        get_inductor_key = partial(inductor.get_cache_factors, self.config, kernels)
        self.files = CodeFiles(self.store, device_name, get_inductor_key)
        self.selector = KernelSelector(self.config, kernels, self._tilings, self.files, self.report)
        self.passes = FusionPassManager(
            Target(kernels, compilation.static_forward_context, compilation.splitting_ops or []),
            dict.fromkeys(disabled_rules, "it is disabled in the settings"),
            load_rules(),
        )
        self.self_check.listeners.append(self._disable_rules)

    def share_disabled_ops(self) -> None:
        """Disable each op that any rank has disabled. Every rank must call this.

        Pipeline-parallel stages compile and self-check separately, each with its own layers.
        """
        self.self_check.disable_ops(gather_all_ranks(self.self_check.disabled))

    def count_matches(self, rule_name: str, num_tokens: int) -> int:
        """Return the rule's rewrite count in the code that runs `num_tokens` tokens."""
        models = (model for model in self.traced_models if model.is_selected)
        return sum(model.count_matches(rule_name, num_tokens) for model in models)

    def mark_ready(self) -> None:
        """End warmup: stop tracking warm ranges and checking the addresses of graph inputs."""
        self.is_ready = True
        self.report.mark_ready()

    def _disable_rules(self, op: FusedOp, failure: str) -> None:
        for model in self.traced_models:
            model.invalidate()
        for rule in self.passes.rules:
            if rule.op is op:
                self.passes.disabled[rule.name] = f"self-check: {failure}"
