"""vLLM's worker, extended with the plugin's compiler, warmup and report."""

import gc
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn
from vllm.compilation.counter import compilation_counter
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from vllm_plugin.capture.device import GraphDevice
from vllm_plugin.compiler.self_check import check_every_kernel
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.tracing import register_compiled_modules
from vllm_plugin.config import BACKEND, get_resolved_settings
from vllm_plugin.features.predicates import has_gated_delta_layers
from vllm_plugin.log import logger
from vllm_plugin.lora.layers import list_lora_calls
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.patches import gc_freeze, jit_monitor, unused_imports
from vllm_plugin.ranks import fail_together
from vllm_plugin.report import Report, format_summary
from vllm_plugin.steps.runner import StepRunner
from vllm_plugin.worker.checkpoint_check import check_checkpoint
from vllm_plugin.worker.layer_checks import check_layer_kernels
from vllm_plugin.worker.model_updates import ModelUpdateMonitor
from vllm_plugin.worker.warmup import warm_up_around_capture


class SpliceWorker(Worker):
    """The base class of each device's worker.

    Attributes:
        graphs: The device's graph capture.
        gated_delta_layer: The qualified name of its `GatedDeltaNet`, imported only if needed.
        uses_triton: Whether the device runs Triton kernels, whose compilations are then counted.
        uses_plugin_pipeline: False if compilation falls back to vLLM's own pipeline.
    """

    graphs: GraphDevice
    runner_class: type[StepRunner]
    gated_delta_layer: str
    uses_triton = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.uses_plugin_pipeline = self.compilation_config.backend == BACKEND
        pipeline = BACKEND if self.uses_plugin_pipeline else "vllm"
        fallback_reason = get_resolved_settings(self.vllm_config).fallback_reason
        self.report = Report(current_platform.device_type, pipeline, fallback_reason)
        self.session = CompileSession(self.vllm_config, self.report, self.create_kernel_set)
        self._update_monitor: ModelUpdateMonitor | None = None

    def create_kernel_set(self) -> KernelSet:
        """Return the device's kernels for this deployment."""
        raise NotImplementedError

    def warm_up_device_kernels(self) -> None:
        """Compile the other kernels that this device would compile on its first requests."""

    def choose_warmup_size(self, token_counts: list[int]) -> int:
        """Return the largest of a range's ascending `token_counts`: it needs the most memory."""
        return token_counts[-1]

    def compile_report(self) -> dict[str, Any]:
        """Return this rank's compile report. This is a public RPC."""
        if self.uses_plugin_pipeline and self.session.store.root:
            self.report.cache.folder = str(self.session.store.root)
        report = self.report.as_dict()
        if not self.uses_plugin_pipeline:
            report["traces"] = compilation_counter.num_graphs_seen
            report["compiles"] = compilation_counter.num_inductor_compiles
        return report

    def get_serving_counts(self) -> dict[str, Any]:
        """Return the part of the report that `/metrics` shows."""
        num_builds = self.report.built_after_ready.total()
        return {"by_range": self.report.count_steps_by_range(), "compiles_after_ready": num_builds}

    def check_kernels(self) -> dict[str, str | None]:
        """Return how each of the device's kernels fails, or None, even if no layer uses it."""
        return check_every_kernel(self.create_kernel_set(), self.model_config.dtype, self.device)

    def init_device(self) -> None:
        """Time `open_device`."""
        with self.report.time_phase("device"):
            self.open_device()

    def open_device(self) -> None:
        """Select the device, initialise the process groups and construct the model runner."""
        super().init_device()

    def load_model(self, **options: Any) -> None:
        """Install the kernels and load the model, adding its compiled modules to the session."""
        session, uses_compiler = self.session, self.uses_plugin_pipeline
        with self.report.time_phase("load"):
            # In either pipeline, because a layer may call the fused ops directly.
            session.kernels.install(current_platform.dispatch_key)
            if has_gated_delta_layers(self.model_config):
                pkgutil.resolve_name(self.gated_delta_layer).register_override()
            if uses_compiler:
                device_name = current_platform.get_device_name(self.local_rank)
                session.enable_compiler(self.graphs, device_name)
            with (
                check_checkpoint(self.vllm_config),
                register_compiled_modules(session) if uses_compiler else nullcontext(),
            ):
                super().load_model(**options)
            if isinstance(runner := self.model_runner, StepRunner) and runner.lora_batch:
                session.lora_batch = runner.lora_batch
                # A compiled graph lists its own calls.
                calls = list_lora_calls(runner.model, includes_linear=not session.models)
                check_layer_kernels(session, nn.Module(), None, calls)

    @fail_together("compilation and memory profiling")
    def determine_available_memory(self) -> int:
        """Return the KV cache's size in bytes. The profiling run also compiles the model."""
        with self.report.time_phase("profile"), gc_freeze.keep_imports_frozen():
            available_bytes = self.measure_kv_cache_memory()
        if self.uses_plugin_pipeline:
            self.session.share_disabled_ops()
        return available_bytes

    def measure_kv_cache_memory(self) -> int:
        """Run the model's profiling pass, and return the bytes that the KV cache may take."""
        return super().determine_available_memory()

    @fail_together("the allocation of the KV cache")
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """Time the allocation of the KV cache."""
        with self.report.time_phase("kv_cache"):
            super().initialize_from_config(kv_cache_config)

    @fail_together("warmup and graph capture")
    def compile_or_warm_up_model(self) -> Any:
        """Warm up and capture, mark the session ready, and start counting compilations."""
        self._update_monitor = None  # Elastic expert parallelism warms up again.
        with self.report.time_phase("warmup"), gc_freeze.keep_imports_frozen():
            compilation_times = self.warm_up_model()
            if isinstance(self.model_runner, StepRunner):
                self._update_monitor = ModelUpdateMonitor(self)
        gc.freeze()  # vLLM's warmup ends with this call, which the block above suppressed.
        self.session.mark_ready()
        if self.rank == 0:
            logger.info("vllm-splice: %s", " ".join(format_summary(self.compile_report())))
        self.session.hooks.enter_context(jit_monitor.count_builds(self.report, self.uses_triton))
        return compilation_times

    def warm_up_model(self) -> Any:
        """Run vLLM's warmup and capture, and return its compilation times."""
        return super().compile_or_warm_up_model()

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        """Update the graphs if the model has changed, then run the step."""
        if self._update_monitor:
            self._update_monitor.update_graphs(scheduler_output)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, *args: Any) -> Any:
        """Return the step's output, with the errors of any adapters that it could not load."""
        output, runner = super().sample_tokens(*args), self.model_runner
        return runner.attach_adapter_errors(output) if isinstance(runner, StepRunner) else output

    def execute_dummy_batch(self) -> Any:
        """Update the graphs if the model has changed, then run the dummy batch."""
        if self._update_monitor:
            self._update_monitor.update_graphs(None)
        return super().execute_dummy_batch()

    def shutdown(self) -> None:
        """Shut down, then remove the session's hooks."""
        # It refers to the weights, which vLLM is about to free.
        self._update_monitor = None
        with self.session.hooks:
            super().shutdown()

    def _make_model_runner(self) -> GPUModelRunner:
        if self.vllm_config.is_mm_encoder_only:
            return super()._make_model_runner()
        return self.runner_class(self.vllm_config, self.device, self.graphs, self.report)

    def _maybe_activate_jit_monitor(self) -> None:
        only_warns = self.session.models and self.observability_config.jit_monitor_mode == "warn"
        with unused_imports.hide_unused_compilers() if only_warns else nullcontext():
            super()._maybe_activate_jit_monitor()

    @contextmanager
    def _get_cudagraph_capture_context(self) -> Iterator[None]:
        """Add the plugin's warmup. vLLM enters this after its own runs, to capture graphs."""
        if self.session.models and self.vllm_config.kernel_config.enable_jit_warmup:
            self.warm_up_device_kernels()
        with (
            warm_up_around_capture(self.model_runner, self.session, self.choose_warmup_size),
            self.report.time_phase("capture"),
            super()._get_cudagraph_capture_context(),
        ):
            yield
        # Before vLLM resets the random seeds and starts to report kernel builds.
        if isinstance(self.model_runner, StepRunner):
            self.model_runner.check_full_step_graphs()
            self.model_runner.monitor_code()
