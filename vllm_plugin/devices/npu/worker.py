"""The worker of the NPU device."""

from typing import Any

import torch
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.mem_utils import MemorySnapshot, format_gib
from vllm.utils.torch_utils import current_stream
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.utils import request_memory

from vllm_plugin.devices.npu import (
    generations,
    int8_linear,
    memory,
    moe,
    self_check,
    sequence_parallel,
)
from vllm_plugin.devices.npu.attention import NpuAttention
from vllm_plugin.devices.npu.encoder_attention import NpuVisionAttention, check_encoder_attention
from vllm_plugin.devices.npu.graph_manager import remove_full_graphs
from vllm_plugin.devices.npu.graphs import NpuGraphs
from vllm_plugin.devices.npu.install import CANN_REMEDY
from vllm_plugin.devices.npu.kernel_set import create_kernel_set, get_fused_all_reduce_threshold
from vllm_plugin.devices.npu.modelslim.loading import prepare_checkpoint
from vllm_plugin.devices.npu.moe_check import check_moe_layers
from vllm_plugin.devices.npu.runner import NpuModelRunner
from vllm_plugin.devices.npu.sampler import NpuSampler, list_sampler_calls
from vllm_plugin.devices.npu.task_queue import (
    EAGER_REMEDY,
    NO_REMEDY,
    format_mode_remedy,
    format_setting_remedy,
    guard_phase,
    require_working_device,
)
from vllm_plugin.devices.npu.topology import is_hccs_mesh
from vllm_plugin.fusion.rule_registry import load_rules
from vllm_plugin.log import logger
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.patches import non_cuda_devices, parallelism
from vllm_plugin.ranks import gather_stage_ranks
from vllm_plugin.worker.layer_checks import check_layer_kernels
from vllm_plugin.worker.torch_kernels import gumbel_noise
from vllm_plugin.worker.torch_worker import TorchWorker


class NpuWorker(TorchWorker):
    """Serves on torch_npu's operators."""

    graphs: NpuGraphs
    sampler_class = NpuSampler
    local_rank: int
    gated_delta_layer = "vllm_plugin.devices.npu.gated_delta.NpuGatedDeltaNet"

    def create_kernel_set(self) -> KernelSet:
        """Return the NPU's kernels, with the fused collectives if this topology supports them."""
        config = self.vllm_config
        threshold = get_fused_all_reduce_threshold(config, self.device_name)
        is_mesh = threshold is not None and is_hccs_mesh(self.device)
        kernels = create_kernel_set(threshold if is_mesh else None)
        is_a3 = generations.ATLAS_A3.match(self.device_name) is not None
        has_links = is_mesh or (is_a3 and self.parallel_config.nnodes == 1)
        return sequence_parallel.add_kernels(kernels, config, has_links, self._list_modules)

    def _list_modules(self) -> list[torch.nn.Module]:
        models = filter(None, (self.get_model(), self.model_runner.get_draft_model()))
        return [module for model in models for module in model.modules()]

    def open_device(self) -> None:
        """Select this rank's NPU, initialise the process groups and construct the runner."""
        if (assigned := self.parallel_config.assigned_physical_gpu_ids) is not None:
            set_assigned_physical_gpu_ids(assigned)
        else:  # vLLM assigns no devices to a data-parallel engine in the user's own process.
            self.local_rank = self.parallel_config.get_local_gpu_index(self.local_rank)
        index = current_platform.logical_device_id_to_visible_device_id(self.local_rank)
        if index >= (count := torch.accelerator.device_count()):
            raise ValueError(f"Rank {self.rank} needs NPU {index}, but {count} are visible.")
        self.device = torch.device("npu", index)
        self.device_name = current_platform.get_device_name(index)
        generations.check_device_generation(self.device_name)
        current_platform.set_device(self.device)
        current_stream()  # vLLM remembers the first stream that it sees.
        require_working_device("its first launch", CANN_REMEDY)
        # Otherwise the host issues a step while the device still runs the previous one.
        is_synchronous = self.speculative_config or not self.scheduler_config.async_scheduling
        self.graphs = NpuGraphs(overlaps_updates=bool(is_synchronous))
        non_cuda_devices.disable_uva()
        non_cuda_devices.run_finalizers_first()
        parallelism.redirect_pipeline_streams()
        parallelism.bound_data_parallel_padding()
        with guard_phase("the initialisation of HCCL"):
            self.init_distributed()
        torch.accelerator.empty_cache()
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = request_memory(self.init_snapshot, self.cache_config)
        with guard_phase("the allocation of the runner's buffers"):
            self._init_workspace_and_model_runner()

    @guard_phase("the loading and self-check of the model")
    def load_model(self, **options: Any) -> None:
        """Load the model, and self-check the device's operators at its shapes."""
        moe.NpuMoEMethod.register_override()
        NpuVisionAttention.register_override()
        int8_linear.register_kernel()
        self.session.self_check.listeners.append(_require_device_after_failure)
        with prepare_checkpoint(self.vllm_config):
            super().load_model(**options)
        with self.report.time_phase("self_check"):
            self._check_device()
        model = self.get_model()
        calls = list_sampler_calls(self.model_runner.sampler, self.device)
        check_layer_kernels(self.session, model, None, [*int8_linear.get_int8_calls(model), *calls])
        with self.report.time_phase("self_check"):
            check_moe_layers(self.compilation_config.static_forward_context.values())

    def _check_device(self) -> None:
        with guard_phase("the self-check of the sampler's noise"):
            is_noise_correct = gumbel_noise.check_device(self.device)
        if not is_noise_correct:
            logger.warning(
                "This NPU computes the sampler's noise wrongly, so the host will. "
                "Steps with a temperature above 0 will be slower."
            )
        attention = self._get_distinct_attention(), self.model_config.dtype, self.device
        batches = self_check.select_batches(
            self.model_config.max_model_len, self.scheduler_config.max_num_batched_tokens
        )
        self_check.check_attention(*attention, self.model_config.is_mm_prefix_lm, batches)
        check_encoder_attention(self.get_model(), self.model_config.dtype, self.device)
        mode = self.compilation_config.cudagraph_mode
        if mode.has_full_cudagraphs():
            remedy = format_mode_remedy(remove_full_graphs(mode))
            with guard_phase("the self-check of decode graphs", remedy):
                error = self_check.get_decode_graph_error(*attention, self.graphs, batches)
            if error := next(filter(None, gather_stage_ranks(error)), None):
                message = "Decode graphs failed their check on this NPU and are off: %s"
                logger.warning(message, error)
                self.compilation_config.cudagraph_mode = remove_full_graphs(mode)

    def _get_distinct_attention(self) -> list[NpuAttention]:
        """Return one attention layer of each shape, for the self-check and for memory sizing."""
        layers = self.compilation_config.static_forward_context.values()
        impls = (getattr(layer, "impl", None) for layer in layers)
        by_shape = {
            (impl.num_heads, impl.num_kv_heads, impl.head_size, impl.window): impl
            for impl in impls
            if isinstance(impl, NpuAttention)
        }
        return list(by_shape.values())

    @guard_phase("compilation and memory profiling", EAGER_REMEDY)
    def measure_kv_cache_memory(self) -> int:
        """Return the KV cache's size in bytes, less a reserve for graphs and attention."""
        available = super().measure_kv_cache_memory()
        runner, layers = self.model_runner, self._get_distinct_attention()
        if not self.cache_config.kv_cache_memory_bytes:
            reserved = memory.get_attention_workspace_bytes(runner, layers)
            # vLLM makes this estimate by itself only on CUDA and XPU.
            if envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS:
                self.cudagraph_memory_estimate = runner.profile_cudagraph_memory()
                reserved += self.cudagraph_memory_estimate
            logger.info("Reserving %s GiB for graphs and attention.", format_gib(reserved))
            available -= reserved
        with set_current_vllm_config(self.vllm_config):
            limit = memory.get_max_kv_cache_bytes(runner, layers) if layers else available
        if available > limit:
            logger.warning("Limiting the KV cache to attention's limit, %s GiB.", format_gib(limit))
        self.available_kv_cache_memory_bytes = min(available, limit)
        return self.available_kv_cache_memory_bytes

    @guard_phase("the allocation of the KV cache")
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """Allocate the KV cache."""
        super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        """Warm up and capture, then start to monitor the steps."""
        times = super().compile_or_warm_up_model()
        self.graphs.monitor.start(has_peers=self.parallel_config.world_size_across_dp > 1)
        return times

    @guard_phase("warmup", EAGER_REMEDY)
    def warm_up_model(self) -> Any:
        """Warm up and capture, then zero the KV cache."""
        times = super().warm_up_model()
        # Between pieces that were only being captured, a KV write stores whatever memory held.
        # Attention reads whole blocks, and masking does not remove a NaN.
        with torch.inference_mode():
            for cache in self.model_runner.kv_caches:
                for plane in cache.unbind(1):
                    plane.zero_()
        return times

    @guard_phase("the check of every kernel")
    def check_kernels(self) -> dict[str, str | None]:
        """Return how each of the NPU's kernels fails, or None."""
        return super().check_kernels()

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        """Run the step's forward pass, and raise NpuError if the task queue has failed."""
        return self.graphs.monitor.run_step(super().execute_model, scheduler_output)

    def sample_tokens(self, *args: Any) -> Any:
        """Return the step's output, or raise NpuError if the task queue has failed."""
        return self.graphs.monitor.run_step(super().sample_tokens, *args)

    def execute_dummy_batch(self) -> Any:
        """Run the dummy batch, and raise NpuError if the task queue has failed."""
        return self.graphs.monitor.run_step(super().execute_dummy_batch)

    def shutdown(self) -> None:
        """Shut down, and release the graphs."""
        super().shutdown()
        # The next engine in this process needs their streams.
        if hasattr(self, "graphs"):
            self.graphs.monitor.close()
            self.graphs.release()

    def _make_model_runner(self) -> NpuModelRunner:
        config, models = self.vllm_config, self.session.models
        return NpuModelRunner(config, self.device, self.graphs, self.report, compiled_models=models)


def _require_device_after_failure(op: FusedOp, failure: str) -> None:
    """Raise NpuError, naming the rules to disable, if `op` has left the NPU unusable."""
    rules = [rule.name for rule in load_rules() if op in (rule.op, *rule.op.inner_ops)]
    remedy = format_setting_remedy(disabled_rules=rules) if rules else NO_REMEDY
    require_working_device(f"the self-check of {op.name}", remedy)
