"""Dispatch each call of a compiled module to the executable of its compile range."""

from typing import Any

from vllm.compilation.partition_rules import should_split
from vllm.config import CompilationConfig, CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context, is_forward_context_available

from vllm_plugin.compiler.executable import Executable
from vllm_plugin.compiler.pipeline import compile_trace
from vllm_plugin.compiler.range_planning import RangePlanner
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.trace import Trace
from vllm_plugin.log import logger
from vllm_plugin.ranges import RangePlan, TokenRange


class CompiledModel:
    """Runs the graph of one module that vLLM compiles, and compiles it when first needed.

    Attributes:
        config: The module's own config. That of a draft model shares the compile settings.
        name: Its name in the log and the report, unique among the traced models.
        plan: Its compile ranges, or None while it needs compiling.
        executables: The result of the latest compilation, by range.
        runs_lora: Whether it serves only batches with adapters, or only those without. None means
            all batches.
    """

    def __init__(self, session: CompileSession, config: VllmConfig, name: str) -> None:
        self.config = config
        self.name = name
        self.plan: RangePlan | None = None
        self.executables: dict[TokenRange, Executable] = {}
        self.runs_lora: bool | None = None
        self._session = session
        self._planner = RangePlanner(config)
        self._warm_ranges: set[TokenRange] = set()

    @property
    def is_selected(self) -> bool:
        """Whether it serves the current batch."""
        lora_batch = self._session.lora_batch
        return lora_batch is None or self.runs_lora in (None, lora_batch.is_active)

    def set_trace(self, trace: Trace) -> None:
        """Make `trace` the graph to run. Compile later, when Dynamo's tracing state is gone."""
        self._trace = trace
        traced_models, report = self._session.traced_models, self._session.report
        if self not in traced_models:
            if any(model.name == self.name for model in traced_models):
                self.name += f" {len(traced_models) + 1}"
            traced_models.append(self)
            report.ranges[self.name] = []
        prefix = "" if self is traced_models[0] else f"{self.name}: "
        for name, dimensions in trace.shapes.dynamic_inputs.items():
            report.dynamic_inputs[prefix + name] = dimensions
        _warn_of_absent_splitting_ops(trace, self.config.compilation_config)
        self.invalidate()

    def invalidate(self) -> None:
        """Make the next use compile the trace again."""
        self.plan = None

    def run(self, *inputs: Any) -> Any:
        """Run the graph on `inputs`, through its piecewise graphs if vLLM's mode asks for them."""
        plan, session = self.ensure_compiled(), self._session
        source = self._trace.shapes.token_source
        num_tokens = inputs[source[0]].shape[source[1]] if source else plan.max_tokens
        if session.is_compile_only:
            return self._trace.create_zero_outputs(num_tokens)
        compile_range = plan.get_range(num_tokens)
        executable = self.executables[compile_range]
        context = get_forward_context() if is_forward_context_available() else None
        mode = context.cudagraph_runtime_mode if context else CUDAGraphMode.NONE
        forward = executable.piecewise if mode == CUDAGraphMode.PIECEWISE else executable.direct
        outputs = forward(*inputs)
        # The profiling run skips attention and the KV write, so it warms nothing.
        if not session.is_ready and (context is None or context.attn_metadata is not None):
            self._warm_ranges.add(compile_range)
            executable.report.record_warmup(num_tokens, is_captured=mode != CUDAGraphMode.NONE)
        return outputs

    def get_cold_token_counts(self) -> list[list[int]]:
        """Return the token counts of each range that warmup has not run. Call after `set_trace`."""
        plan = self.ensure_compiled()
        return [plan.get_token_counts(key) for key in plan.ranges if key not in self._warm_ranges]

    def count_matches(self, rule_name: str, num_tokens: int) -> int:
        """Return the rule's rewrite count in the range of `num_tokens`. Call after `set_trace`."""
        plan = self.ensure_compiled()
        if num_tokens > plan.max_tokens:
            return 0
        return self.executables[plan.get_range(num_tokens)].matches[rule_name]

    def ensure_compiled(self) -> RangePlan:
        """Compile the trace unless that has been done, and return its ranges."""
        if self.plan is None:
            compiled = compile_trace(self._session, self._trace, self._planner, self.name)
            (self.plan, self.executables), self._warm_ranges = compiled, set()
        return self.plan


def _warn_of_absent_splitting_ops(trace: Trace, compilation: CompilationConfig) -> None:
    for op in compilation.splitting_ops or []:
        is_default = op in compilation._attention_ops or op.endswith("kv_cache_update")
        if not is_default and not any(should_split(node, [op]) for node in trace.graph.nodes):
            logger.warning("splitting_ops names %r, which this model's graph does not call.", op)
