"""The source that each module of `patches/` relies on.

contract.txt records the names and signatures that a patch uses. This table has what a signature
does not show: that the target calls what is replaced, and that the reason for the patch remains.
"""


class Absent(str):
    """A fragment that the target must not contain. If it appears, the patch may be obsolete."""


DYNAMO = "torch._dynamo"
ENGINE = "vllm.v1.engine"
EXECUTOR = "vllm.v1.executor"
GPU = "vllm.v1.worker.gpu"
GPU_RUNNER = f"{GPU}.model_runner.GPUModelRunner"
JIT_FUNCTION = "triton.runtime.jit.JITFunction"
SAMPLER = f"{GPU}.sample.sampler.Sampler"
SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"
WARM_UP = "vllm.v1.worker.gpu_worker.Worker._compile_or_warm_up_model"

# By patch module, then by function, class or module: source fragments. Whitespace is ignored.
ASSUMPTIONS = {
    "after_import": {
        "vllm.config.compilation": ["from vllm.platforms import current_platform"],
        "vllm.platforms.__getattr__": ["resolve_obj_by_qualname(platform_cls_qualname)()"],
    },
    "attention_plan": {
        f"{GPU}.model_states.default.DefaultModelState.prepare_attn": [
            "max_seq_len = self.max_model_len else: max_seq_len = seq_lens_cpu_upper_bound["
        ],
        "vllm.v1.attention.backends.flash_attn.FlashAttentionMetadataBuilder.build": [
            "max_seq_len = common_attn_metadata.max_seq_len",
            "self.aot_sliding_window = (-1, -1)",
            "num_actual_tokens <= self.max_cudagraph_size",
        ],
    },
    "change_detection": {
        f"{GPU}.model_states.interface.ModelState.compute_sample_logits": [".compute_logits("],
        f"{EXECUTOR}.multiproc_executor.WorkerProc.worker_busy_loop": ["self._execute_worker_rpc("],
        f"{EXECUTOR}.uniproc_executor.UniProcExecutor.collective_rpc": ["= run_method("],
        f"{ENGINE}.utils.CoreEngineProcManager.__init__": [
            'name=f"EngineCore_DP{global_index}" if is_dp else "EngineCore"'
        ],
    },
    "compilation_settings": {
        "vllm.config.compilation.CompilationConfig": ["return CUDAGraphMode[value.upper()]"],
        "vllm.config.compilation.PassConfig.__post_init__": ['The fusion will be disabled."'],
        "vllm.config.vllm.VllmConfig._maybe_enable_breakable_cudagraph": [
            ".use_breakable_cudagraph = enabled"
        ],
        "vllm.config.compilation.CompilationConfig.compile_factors": ["get_compile_factors(self,"],
        "vllm.config.utils.get_compile_factors": ["in fields(config)"],
        "vllm.config.utils.replace": ["f.name: getattr(dataclass_instance, f.name)"],
        f"{ENGINE}.core.EngineCoreProc._perform_handshakes": ["vllm_config.__post_init__()"],
    },
    "compile_caches": {
        "torch._inductor.config": ['alias="torch.compiler.config.force_disable_caches"'],
        "torch._inductor.runtime.cache_dir_utils.cache_dir": ['"TORCHINDUCTOR_CACHE_DIR"'],
        "triton.knobs.cache_knobs": ['"TRITON_CACHE_DIR"', '"TRITON_CACHE_MANAGER"'],
        "vllm.compilation.backends.VllmBackend": [
            "cache_dir = self.compilation_config.cache_dir os.makedirs(cache_dir,"
        ],
        "torch._inductor.codecache._precompile_header": ["_HEADER_DIR", "_HEADER_LOCK_DIR"],
        "torch._inductor.codegen.cpp.CppScheduling.define_kernel": ["async_compile.cpp_pybinding("],
        "torch._inductor.cpu_vec_isa.VecISA": ["config.cpp.vec_isa_ok"],
        "torch._inductor.runtime.cache_dir_utils.triton_cache_dir": ['"TRITON_CACHE_DIR"'],
        "triton.runtime.cache.FileCacheManager.__init__": ["self.cache_dir = knobs.cache.dir"],
        "triton.runtime.cache.get_cache_manager": ["knobs.cache.manager_class or FileCacheManager"],
    },
    "compiled_models": {
        "vllm.config.vllm.VllmConfig._maybe_enable_breakable_cudagraph": [
            "elif self._uses_breakable_cudagraph_by_default():"
        ],
        "vllm.config.vllm.default_breakable_cudagraph_architectures": ["| _QWEN3_5_ARCHITECTURES"],
        "vllm.model_executor.model_loader.utils.get_model_architecture": [
            "return _MODEL_ARCH_BY_HASH[key]"
        ],
        "vllm.model_executor.models.qwen3_5": ["@support_torch_compile("],
        "vllm.model_executor.models.registry": ['("vllm.models.qwen3_5", "Qwen3_5ForCausalLM")'],
    },
    "dynamo_backend": {
        f"{DYNAMO}.output_graph.OutputGraph.synthetic_graph_input": [
            ".remove_guards_with_source(source)"
        ],
        "vllm.compilation.decorators._support_torch_compile": [
            "if self._allow_aot_compile and",
            "return self.aot_compiled_fn(self, *args, **kwargs)",
        ],
        "vllm.compilation.wrapper.TorchCompileWithNoGuardsWrapper.__init__": [
            "compilation_config.init_backend(",
            "if self._allow_aot_compile and",
            "torch.compiler.skip_all_guards_unsafe",
        ],
    },
    "engine_metrics": {
        "prometheus_client.metrics.Histogram.observe": [
            "self._sum.inc(amount)",
            "enumerate(self._upper_bounds): if amount <= bound: self._buckets[i].inc(1)",
        ],
        "vllm.v1.metrics.loggers.PrometheusStatLogger.record": [
            "self.counter_generation_tokens[engine_idx].inc(iteration_stats.num_generation_tokens)",
            "self.histogram_iteration_tokens[engine_idx].observe(",
            "self.histogram_inter_token_latency[engine_idx].observe(itl)",
        ],
        "vllm.entrypoints.launchers.utils.server_utils": ["await engine_client.do_log_stats()"],
    },
    "failed_capture": {
        "vllm.distributed.device_communicators.custom_all_reduce.CustomAllreduce.capture": [
            "finally: self._IS_CAPTURING = False if not self.disabled: self.register_graph_buffers("
        ],
        "vllm.distributed.parallel_state.GroupCoordinator.graph_capture": ["ca_comm.capture()"],
    },
    "quantization_fields": {
        "vllm.config.vllm.VllmConfig._get_quantization_config": [
            "from vllm.model_executor.model_loader.weight_utils import get_quant_config"
        ],
    },
    "fp8_kernel_table": {
        "vllm.model_executor.kernels.linear": [
            "possible_kernels=_POSSIBLE_FP8_KERNELS",
            "possible_kernels=_POSSIBLE_FP8_BLOCK_KERNELS",
        ],
        "vllm.model_executor.kernels.linear.choose_scaled_mm_linear_kernel": [
            "possible_kernels.get(current_platform._enum"
        ],
        "vllm.model_executor.kernels.linear.register_linear_kernel": [
            "_POSSIBLE_FP8_KERNELS[platform].append(kernel_class)"
        ],
    },
    "gc_freeze": {WARM_UP: ["gc.unfreeze() freeze_gc_heap()"]},
    "inductor_options": {
        "vllm.compilation.passes.inductor_pass.pass_context": ["global _pass_context"],
        "vllm.config.kernel.IrOpPriorityConfig.set_priority": [".set_priority("],
    },
    "instance_overrides": {
        # `steps/latent_metadata.py` repeats this part of the build inside a graph.
        "vllm.v1.attention.backends.mla.flashattn_mla": [
            "scheduler_metadata = self._schedule_decode(num_reqs=seq_lens_device.shape[0],",
            "self.scheduler_metadata[n:] = 0",
            Absent("update_draft_decode_metadata"),
        ],
        f"{GPU_RUNNER}.initialize_kv_cache": ["self.cudagraph_manager = ModelCudaGraphManager("],
        f"{GPU_RUNNER}.execute_model": ["num_active_loras = 0 if self.lora_config:"],
        "vllm.lora.layers.base_linear.BaseLinearLayerWithLoRA": [
            "output = apply_flattened(apply, x) return self._apply_lora_to_output(x, output)"
        ],
        f"{GPU_RUNNER}.sample": ["self.model_state.compute_sample_logits("],
        f"{GPU}.cudagraph_utils.prepare_inputs_to_capture": [
            ".get_dummy_slot_mappings(num_tokens)"
        ],
        f"{SAMPLER}.__init__": [
            "[logit_bias_state, self.penalties_state, bad_words_state, *custom"
        ],
        f"{SAMPLER}.apply_sampling_params": [
            "np.any(self.needs_logits_processing[idx_mapping_np])",
            "for processor in self.logits_processors:",
            "self.thinking_budget_state.apply(logits, ctx)",
        ],
        f"{GPU}.spec_decode.rejection_sampler.RejectionSampler._verify": [
            "processed_logits = self.sampler.apply_sampling_params(",
            "draft_temperature=self.sampler.sampling_states.draft_temperature.gpu,",
            "np.any(self.sampler.may_mask_logits[idx_mapping_np])",
        ],
        # `steps/drafting.py` repeats these calls inside a graph.
        f"{GPU}.spec_decode.target_dependent_ar.speculator": [
            "self._prefill(num_reqs, prefill_batch_desc.num_tokens, attn_metadata, slot_mappings,",
        ],
        f"{GPU}.spec_decode.autoregressive.speculator": [
            "self._prepare_decode_inputs(input_batch, num_rejected, num_reqs, skip_attn,",
            "self._fused_multi_step_decode(num_reqs, batch_desc.num_tokens, attn_metadata,",
        ],
        f"{GPU}.spec_decode.standalone_ar.speculator": [
            "out=self.expanded_slot_mappings,",
            "BLOCK_SIZE = min(512, next_power_of_2(max_total_out))",
        ],
        f"{SAMPLER}.sample": ["self.sampling_states.any_explicit_seed(idx_mapping_np)"],
        f"{GPU}.sample.states.SamplingStates.any_explicit_seed": ["self.seeds_set["],
        f"{SCHEDULER}.__init__": ["self.kv_cache_manager = KVCacheManager("],
        f"{SCHEDULER}.schedule": [
            "self.kv_cache_manager.new_step_starts()",
            "token_budget = self.max_num_scheduled_tokens",
            "num_running >= self.max_num_active_reqs",
            "preempted_req = self.running[-1]",
        ],
        f"{GPU_RUNNER}._dummy_run": ["min(num_tokens, self.max_num_reqs)"],
        f"{GPU_RUNNER}._init_runtime_state": [
            "self.sampler = Sampler(",
            "register_top_k_top_p_warmups()",
        ],
        "vllm.v1.sample.ops.topk_topp_triton.register_warmups": [
            "_levels_warmup.register_warmup()",
            "_filter_warmup.register_warmup()",
        ],
    },
    "jit_monitor": {
        f"{DYNAMO}.callback.CompilationCallbackHandler": ["self.start_callbacks.remove(callback)"],
        f"{JIT_FUNCTION}._do_compile": ["knobs.runtime.jit_post_compile_hook"],
    },
    "lora_requests": {
        f"{ENGINE}.core.EngineCore.step": ["self.scheduler.update_from_output("],
        f"{ENGINE}.core.EngineCore.step_with_batch_queue": [
            "self._process_aborts_queue() engine_core_outputs = self.scheduler.update_from_output("
        ],
        f"{ENGINE}.core.EngineCore.preprocess_add_request": ["frontend_block_hashes(request,"],
        "vllm.v1.core.kv_cache_utils._gen_lora_extra_hash_keys": [
            'return [("lora", lora_request.lora_name, lora_request.lora_path)]'
        ],
    },
    "log_filters": {
        "vllm.config.model": ['logger.info("Downcasting %s to %s.", config_dtype, torch_dtype)'],
        "vllm.model_executor.models.utils": [
            '"Attempted to load weight %s with dtype %s into " "parameter with dtype %s",'
            "weight_qualname, weight_data.dtype,"
        ],
        "vllm.config.scheduler.SchedulerConfig.get_scheduler_cls": [
            'async scheduling being disabled.", self.scheduler_cls,'
        ],
    },
    "model_capture_sizes": {
        "vllm.model_executor.models.config.GptOssForCausalLMConfig": [
            "getattr(compilation_config, name) is None",
            '"max_cudagraph_capture_size",',
            Absent("get_cudagraph_capture_defaults"),
        ],
    },
    "model_inspection": {
        "vllm.model_executor.models.registry._LazyRegisteredModel": [
            "_run_in_subprocess(lambda: _ModelInfo.from_model_cls("
        ],
    },
    "modelslim": {
        "vllm.config.model.ModelConfig.__post_init__": ["self._verify_quantization()"],
        "vllm.config.model.ModelConfig._verify_quantization": [
            "quant_cfg = self.model_arch_config.quantization_config if quant_cfg is not None:"
        ],
    },
    "parallelism": {
        "vllm.forward_context.DPMetadata": [
            "assert num_tokens_across_dp_cpu[dp_rank] == batchsize",
            "self.local_sizes = _compute_sp_num_tokens(",
        ],
        f"{GPU}.pp_utils.PPHandler": ["torch.cuda.Stream(device)", "with torch.cuda.stream("],
        f"{GPU}.dp_utils.dispatch_cg_and_sync_dp": ["return sync_cudagraph_and_dp_padding("],
        f"{GPU}.dp_utils.sync_cudagraph_and_dp_padding": [
            "CUDAGraphMode(int(cg_mode_across_dp.min()))",
            "num_tokens_across_dp_full[:] = synced_desc.num_tokens",
        ],
        "vllm.v1.worker.gpu_worker.Worker.execute_dummy_batch": [
            "self.model_runner.decode_query_len,"
        ],
    },
    "non_cuda_devices": {
        f"{ENGINE}.core_client.InprocClient": ["weakref.finalize(self, self.engine_core.shutdown)"],
        "weakref.finalize": ["atexit.register(self._exitfunc)"],
        f"{GPU}.buffer_utils.UvaBufferPool.__init__": [
            "UvaBuffer if is_uva_available() else NonUvaBuffer"
        ],
        f"{GPU}.cudagraph_utils.CudaGraphManager.capture": [
            "graph = torch.cuda.CUDAGraph()",
            "torch.cuda.graph(graph, pool, stream=",
            "graph_capture(self.device, stream) as context",
        ],
        "vllm.model_executor.models.qwen3_vl": ["triton_pos_embed_interpolate if HAS_TRITON else"],
        "vllm.triton_utils.importing.TritonPlaceholder": [Absent("next_power_of_2")],
        "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p": ["if HAS_TRITON and"],
        f"{GPU}.spec_decode.ngram.speculator.NgramGPUSpeculator": ["if not HAS_TRITON: raise"],
        f"{GPU}.warmup": ["scheduler_config.max_num_seqs"],
        WARM_UP: ["compilation_config.get_compile_ranges()"],
        "torch.cuda._nvml_based_avail": ['"PYTORCH_NVML_BASED_CUDA_CHECK"'],
        "vllm.v1.worker.cpu.shm": ["torch.cuda.Stream ="],
    },
    "output_processor": {
        f"{ENGINE}.async_llm.AsyncLLM.__init__": ["self.output_processor = OutputProcessor("],
        f"{ENGINE}.llm_engine.LLMEngine.__init__": ["self.output_processor = OutputProcessor("],
        f"{ENGINE}.output_processor.OutputProcessor": ["self._update_stats_from_output("],
        "vllm.v1.metrics.stats.IterationStats.update_from_output": [
            "self.inter_token_latencies_iter.append(itl)"
        ],
    },
    "token_texts": {
        f"{ENGINE}.detokenizer.IncrementalDetokenizer.from_new_request": [
            "return FastIncrementalDetokenizer(tokenizer, request)"
        ],
        f"{ENGINE}.detokenizer.FastIncrementalDetokenizer.decode_next": [
            "token = self._protected_step(next_token_id)"
        ],
    },
    "sample_logprobs": {
        f"{ENGINE}.logprobs.LogprobsProcessor._decode_rows": [
            "convert_ids_list_to_tokens(self.tokenizer,",
            "self._verify_tokens(",
        ],
        f"{ENGINE}.logprobs.LogprobsProcessor._get_sampled_context_ids": ["max_context: int = 4"],
        f"{ENGINE}.output_processor.RequestState._new_completion_output": [
            "logprobs = logprobs[-num_new_tokens:]"
        ],
    },
    "report_route": {
        # The patch works only while this import is inside the function.
        "vllm.plugins.endpoint_plugins.interface.attach_endpoint_plugins": [
            "from vllm.plugins import load_endpoint_plugins",
            ".attach_router(app)",
        ],
    },
    "request_limits": {
        f"{ENGINE}.input_processor.InputProcessor.process_inputs": [
            "sampling_params.update_from_generation_config(",
            "sampling_params.update_from_tokenizer(",
        ],
        f"{GPU}.sample.logit_bias.LogitBiasState.add_request": [
            "if num_allowed_token_ids > MAX_NUM_ALLOWED_TOKEN_IDS: raise",
            "if num_logit_bias > MAX_NUM_LOGIT_BIAS_TOKENS: raise",
            "if num_stop_token_ids > MAX_NUM_STOP_TOKEN_IDS: raise",
        ],
    },
    "spawn_method": {
        "vllm.utils.system_utils._maybe_force_spawn": [
            'os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"',
            Absent("current_platform"),
        ],
    },
    "start_errors": {
        "vllm.engine.arg_utils.EngineArgs.create_engine_config": ["VllmConfig("],
        f"{ENGINE}.core": ['logger.exception("EngineCore failed to start.")'],
        f"{ENGINE}.utils.wait_for_engine_startup": ["raise RuntimeError("],
        f"{EXECUTOR}.multiproc_executor": ['logger.exception("WorkerProc failed to start.")'],
        f"{EXECUTOR}.multiproc_executor.WorkerProc.wait_for_ready": ["raise e"],
    },
    "start_interrupt": {
        "asyncio.tasks.Task.cancel": ["self._must_cancel = True"],
        f"{ENGINE}.utils.launch_core_engines": ["wait_for_engine_startup(handshake_socket,"],
        f"{ENGINE}.utils.wait_for_engine_startup": ["launch: CoreEngineLaunch,):"],
        f"{ENGINE}.utils.CoreEngineLaunch": ["engine_manager:"],
    },
    "step_timers": {
        f"{ENGINE}.core.EngineCore.step": [
            "self.scheduler.schedule(",
            "self.scheduler.update_from_output(",
        ],
        f"{ENGINE}.core_client.InprocClient.__init__": ["self.engine_core = EngineCore("],
        f"{GPU}.cudagraph_utils.CudaGraphManager.run_fullgraph": ["self.graphs[desc].replay()"],
    },
    "triton_launch": {
        f"{JIT_FUNCTION}.__getitem__": ["self.run(grid=grid, warmup=False,"],
        f"{JIT_FUNCTION}.run": ["for hook in self.pre_run_hooks:", "if not warmup:"],
        f"{JIT_FUNCTION}._do_compile": ["_async_compile.active_mode.get()"],
    },
    "unguarded_reads": {
        f"{DYNAMO}.symbolic_convert": ["if is_stdlib(fglobals_value)", "tls.current_tx = self"],
        f"{DYNAMO}.symbolic_convert.InstructionTranslatorBase.LOAD_ATTR": ["self._load_attr("],
        f"{DYNAMO}.symbolic_convert.InstructionTranslatorBase._load_attr": ["obj = self.pop()"],
        f"{DYNAMO}.variables.dicts.ConstDictVariable": [
            "self.getitem_const_raise_exception_if_absent(",
        ],
        f"{DYNAMO}.variables.functions": [
            "config.skip_guards_on_constant_func_defaults",
            "return invoke_and_store_as_constant(",
        ],
        f"{DYNAMO}.variables.nn_module": ["from .functions import invoke_and_store_as_constant"],
    },
    "unused_imports": {
        "vllm.utils.jit_monitor": ["import cutlass.cute", 'import_module("tilelang.jit")'],
        "vllm.compilation.passes.fusion.allreduce_rms_fusion": ['if find_spec("flashinfer"):'],
        "vllm.compilation.passes.fusion.rms_quant_fusion": [
            "from flashinfer import add_rmsnorm_fp4quant except ImportError: pass"
        ],
        f"{SAMPLER}.__init__": ["not return_sampling_mask and flashinfer_sampler_supported()"],
    },
    "vllm_warmup": {
        f"{GPU}.warmup._warmup_kernels": ["model_runner.scheduler_config.max_num_seqs"],
        "vllm.model_executor.warmup.kernel_warmup.kernel_warmup": [
            "flashinfer_autotune(worker.model_runner)",
            "qwen_triton_warmup(worker.model_runner,",
        ],
    },
}
