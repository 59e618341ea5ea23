"""The feature table: what each device does with each of vLLM's features.

To reject a feature, fall back for it or exclude it from graphs, add one `Feature` to `TABLE`, and
run `python -m tests.support.feature_table` to update docs/models.md. Each row is independent, and
the most restrictive row that a deployment uses decides. A fallback names the first such row.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from vllm import envs

from vllm_plugin.features import lora, predicates, quantization

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

OTHER_MODEL = "Choose another model, or serve this one on an NVIDIA GPU."
UNQUANTIZED_MODEL = "Serve an unquantised checkpoint, without --quantization."
# By `Feature.code`: the public keys of the report's `steps.ordinary` that are not `Feature.name`.
REPORT_KEYS = {
    **dict.fromkeys(["lora_experts", "lora_layers", "lora_options"], "LoRA"),
    "pipeline_parallel_size": "pipeline or context parallelism",
    "prefill_context_parallel_size": "pipeline or context parallelism",
    "decode_context_parallel_size": "pipeline or context parallelism",
    "external_data_parallel": "pipeline or context parallelism",
    "moe_data_parallel": "experts across data-parallel ranks",
    "other_speculation": "speculative decoding",
    "pooling": "a model that does not generate",
    "encoder_decoder": "inputs other than tokens",
    "enable_prompt_embeds": "inputs other than tokens",
    "sparse_mla": "latent attention",
    "other_mla": "latent attention",
    "state_space": "state-space layers",
    "kv_connector_layout": "a KV connector",
    "rswa": "a window that keeps the prompt",
}


class Status(Enum):
    """Who compiles a model that uses a feature: the plugin, vLLM's own pipeline, or nobody."""

    FUSED = "fused"
    FALLBACK = "fallback"
    REJECTED = "rejected"


@dataclass(frozen=True, kw_only=True)
class Support:
    """A compilation status for each device, and the graphs that remain possible in any pipeline.

    Attributes:
        cuda, cpu, npu: The status on the platform with that `device_name`.
        full_step: Whether a decode step, with input preparation and sampling, can be one graph.
        mixed_batch: Whether the forward pass of a batch with prefills can be one full graph.
    """

    cuda: Status = Status.FUSED
    cpu: Status = Status.FUSED
    npu: Status = Status.FUSED
    full_step: bool = True
    mixed_batch: bool = True


@dataclass(frozen=True)
class Feature:
    """A model property or an engine setting whose support the table records.

    Attributes:
        code: The stable identifier that errors carry and tests assert on.
        name: The noun phrase for messages and for docs/models.md.
        is_used: Returns a true value if a config uses the feature.
        option: The flag, environment variable or request parameter that enables it, if any.
        remedy: What to do where it is rejected, unless that is to drop `option` or the model.
    """

    code: str
    name: str
    is_used: Callable[[VllmConfig], object]
    option: str = ""
    _: KW_ONLY
    remedy: str = ""

    @property
    def report_key(self) -> str:
        """The key in the report's `steps.ordinary` of the fallback steps that it causes."""
        return REPORT_KEYS.get(self.code, self.name)

    def get_remedy(self) -> str:
        """Return the sentence that tells a user what to do where the feature is rejected."""
        return self.remedy or (f"Start without {self.option}." if self.option else OTHER_MODEL)


def from_model(code: str, name: str, predicate: Callable[[Any], object], **fields: Any) -> Feature:
    """Return a feature whose `predicate` takes the `ModelConfig`, which a config may lack."""
    return Feature(code, name, lambda c: c.model_config and predicate(c.model_config), **fields)


def from_moe(code: str, name: str, predicate: Callable[[ModelConfig], object]) -> Feature:
    """Return a variant of MoE layers, whose `predicate` takes an MoE model's `ModelConfig`."""
    return from_model(code, f"MoE with {name}", lambda model: model.is_moe and predicate(model))


def from_option(path: str, name: str, off: Container = (None, False), **fields: Any) -> Feature:
    """Return a feature that one field of vLLM's config enables. The field's name is its code.

    Args:
        path: The sub-config and the field, such as `parallel_config.enable_eplb`.
        name: The feature's display name.
        off: The field's values that leave the feature unused.
        fields: Other fields of the `Feature`. `option` defaults to the flag that vLLM derives.
    """
    section, field = path.split(".")
    fields.setdefault("option", "--" + field.replace("_", "-"))

    def is_used(config: VllmConfig) -> bool:
        return (owner := getattr(config, section)) is not None and getattr(owner, field) not in off

    return Feature(field, name, is_used, **fields)


def from_maximum(path: str, maximum: int) -> Feature:
    """Return the feature that the integer field at `path` exceeds `maximum`."""
    field = path.partition(".")[2]
    remedy = f"Lower --{field.replace('_', '-')}."
    return from_option(path, f"{field} above {maximum}", range(maximum + 1), remedy=remedy)


def from_parallel_size(kind: str, **fields: Any) -> Feature:
    """Return the feature that `parallel_config.<kind>_parallel_size` exceeds 1."""
    name = f"{kind.replace('_', ' ')} parallelism"
    return from_option(f"parallel_config.{kind}_parallel_size", name, off=[1], **fields)


def from_quantization(code: str, name: str, **fields: Any) -> Feature:
    """Return a quantisation format. `classify_quantization` includes its `code`."""
    fields["remedy"] = UNQUANTIZED_MODEL
    return Feature(code, name, lambda c: code in quantization.classify_quantization(c), **fields)


def from_speculation(code: str, method: str) -> Feature:
    """Return a speculative `method`. `predicates.classify_speculation` returns its `code`."""
    name, option = f"speculative decoding with {method}", "--speculative-config"
    return Feature(code, name, lambda c: predicates.classify_speculation(c) == code, option)


def from_variable(code: str, name: str, variable: str) -> Feature:
    """Return a feature that one of vLLM's environment variables enables."""
    return Feature(code, name, lambda _: getattr(envs, variable), variable)


def from_request(code: str, name: str, parameter: str) -> Feature:
    """Return a feature that a request's `parameter` enables, and therefore no config uses."""
    return Feature(code, name, lambda _: False, parameter)


FALLBACK, REJECTED = Status.FALLBACK, Status.REJECTED

# CUDA falls back where vLLM has passes that the plugin lacks or has not verified. The CPU and the
# NPU reject what needs Triton or vLLM's CUDA kernels. Graphs exclude host work in every step.
TABLE: dict[Support, list[Feature]] = {
    Support(cuda=FALLBACK, full_step=False, mixed_batch=False): [
        Feature(
            "moe_data_parallel",
            "data parallelism with an MoE model",
            predicates.uses_moe_data_parallelism,
            "--data-parallel-size",
        ),
    ],
    Support(cuda=FALLBACK, npu=REJECTED, full_step=False, mixed_batch=False): [
        Feature(
            "external_data_parallel",
            "data parallelism with external_launcher",
            predicates.uses_external_data_parallelism,
            "--data-parallel-size",
        ),
    ],
    Support(cuda=FALLBACK, cpu=REJECTED, npu=REJECTED, full_step=False, mixed_batch=False): [
        from_parallel_size("prefill_context"),
        from_parallel_size("decode_context"),
        from_speculation("other_speculation", "another method or kind of draft"),
        Feature(
            "lora_experts",
            "LoRA on MoE blocks",
            lora.targets_experts,
            remedy="Set --lora-target-modules qkv_proj o_proj.",
        ),
        Feature(
            "lora_layers",
            "LoRA with MLA, recurrent layers, pooling or pipeline parallelism",
            lora.targets_other_layers,
            remedy="Start without --enable-lora.",
        ),
        Feature(
            "lora_options",
            "LoRA that is fully sharded, in an encoder, on two streams or in another dtype",
            lora.uses_other_options,
            remedy="Start without --fully-sharded-loras, --enable-tower-connector-lora, "
            "VLLM_LORA_ENABLE_DUAL_STREAM, --lora-dtype and head_dtype.",
        ),
        from_model("encoder_decoder", "encoder-decoder models", lambda m: m.is_encoder_decoder),
        from_model(
            "state_space",
            "state-space layers other than Qwen's Gated DeltaNet",
            predicates.has_other_recurrent_state,
        ),
        from_option("cache_config.use_replayssm", "ReplaySSM"),
        from_model("sparse_mla", "sparse MLA", predicates.uses_sparse_mla),
        from_model(
            "other_mla", "MLA in layers other than DeepSeek-V3's", predicates.uses_other_mla
        ),
    ],
    Support(cuda=FALLBACK, cpu=REJECTED, npu=REJECTED): [
        from_quantization(quantization.OTHER, "other quantisation formats"),
        Feature(
            "other_cache_dtype",
            "a quantised KV cache other than FP8, or with MLA",
            predicates.has_other_cache_dtype,
            remedy="Set --kv-cache-dtype to the model's dtype.",
        ),
        Feature(
            "weight_offloading",
            "weight offloading",
            predicates.uses_weight_offloading,
            "--cpu-offload-gb and --offload-group-size",
        ),
        Feature(
            "gated_delta_variant",
            "Gated DeltaNet with speculative decoding",
            lambda c: c.speculative_config and predicates.has_gated_delta_layers(c.model_config),
            "--speculative-config",
        ),
        from_option("kernel_config.linear_backend", "an explicit linear backend", off=["auto"]),
        from_variable("batch_invariance", "batch-invariant mode", "VLLM_BATCH_INVARIANT"),
        Feature(
            "breakable_graphs",
            "breakable CUDA graphs",
            lambda c: c.compilation_config.use_breakable_cudagraph,
            remedy="Set VLLM_USE_BREAKABLE_CUDAGRAPH=0.",  # Some architectures default to 1.
        ),
    ],
    Support(cpu=REJECTED, npu=REJECTED, full_step=False, mixed_batch=False): [
        Feature("diffusion", "diffusion", lambda c: c.diffusion_config),
        Feature(
            "kv_connector_layout",
            "a KV connector with MLA, recurrent layers or KV caches of several shapes",
            predicates.has_connector_for_other_layout,
            "--kv-transfer-config",
        ),
        from_option(
            "parallel_config.use_ubatching", "microbatches", option="--enable-dbo and --ubatch-size"
        ),
        from_option("parallel_config.enable_batch_sharded_sampling", "batch-sharded sampling"),
        from_option("parallel_config.enable_eplb", "expert load balancing"),
        Feature("watermark", "watermarking", lambda c: c.watermark_config, "--watermark-config"),
        from_option("model_config.enable_prompt_embeds", "prompt embeddings"),
        from_option("model_config.enable_trace_replay", "trace replay"),
        from_option("model_config.return_sampling_mask", "sampling masks"),
        from_model("rswa", "R-SWA attention", lambda m: m.rswa_window is not None),
    ],
    Support(cpu=REJECTED, npu=REJECTED): [
        from_quantization("fp8", "FP8 W8A8 quantisation"),
        from_quantization("fp8_moe", "FP8 W8A8 MoE models"),
        from_quantization("w8a16", "W8A16 quantisation (int8 or FP8)"),
        from_quantization("block_fp8", "block FP8 quantisation"),
        from_quantization("nvfp4", "NVFP4 quantisation"),
        from_quantization("mxfp4", "MXFP4 quantisation other than gpt-oss's"),
        from_quantization("quantized_moe", "MoE models in an integer or FP4 format"),
        Feature(
            "quantized_mla",
            "MLA with quantisation other than ModelSlim's",
            lambda c: quantization.has_vllm_format(c) and c.model_config.use_mla,
            remedy=UNQUANTIZED_MODEL,
        ),
        Feature(
            "quantized_gated_delta",
            "Gated DeltaNet with quantisation other than ModelSlim's",
            lambda c: (
                quantization.has_vllm_format(c)
                and predicates.has_gated_delta_layers(c.model_config)
            ),
            remedy=UNQUANTIZED_MODEL,
        ),
        Feature("cache_dtype", "an FP8 KV cache", predicates.has_fp8_cache, "--kv-cache-dtype"),
        Feature(
            "cache_scheme",
            "a checkpoint with kv_cache_scheme",
            quantization.has_cache_scheme,
            remedy="Set --kv-cache-dtype to the model's dtype.",
        ),
        from_option(
            "parallel_config.all2all_backend",
            "an all-to-all backend other than allgather_reducescatter",
            off=["allgather_reducescatter"],
        ),
        from_option(
            "parallel_config.expert_placement_strategy",
            "round-robin expert placement",
            off=["linear"],
        ),
        Feature(
            "data_parallel_draft_model",
            "a plain draft model for an MoE model with data parallelism",
            lambda c: (
                predicates.classify_speculation(c) == "draft_model"
                and predicates.uses_moe_data_parallelism(c)
            ),
            remedy="Use MTP, EAGLE or n-grams in --speculative-config.",
        ),
        # The input of a later stage is then a shard, whose size is not the token count.
        Feature(
            "sharded_pipeline",
            "pipeline parallelism together with data, tensor and expert parallelism",
            lambda c: (
                c.parallel_config.use_sequence_parallel_moe
                and c.parallel_config.pipeline_parallel_size > 1
            ),
            remedy="Start without --pipeline-parallel-size.",
        ),
        from_option("parallel_config.enable_elastic_ep", "elastic expert parallelism"),
        from_option("parallel_config.enable_fault_tolerance", "fault-tolerant data parallelism"),
        from_option("model_config.use_fp64_gumbel", "float64 Gumbel noise"),
        # vLLM turns this into a KV connector after the platform has checked the config.
        from_option("cache_config.kv_offloading_size", "KV offloading", off=[None]),
        from_option("kernel_config.moe_backend", "an explicit MoE backend", off=["auto"]),
        from_option(
            "compilation_config.cudagraph_mm_encoder",
            "graphs of a multimodal encoder",
            option="-cc.cudagraph_mm_encoder",
        ),
        Feature(
            "mtp_variant",
            "MTP with several modules or with Gemma 4's assistant",
            predicates.uses_mtp_variant,
            remedy="Choose another method, or for several modules set num_speculative_tokens to 1.",
        ),
        Feature(
            "speculation_option",
            "the speculative options rejection_sample_method, enable_adaptive_verification, "
            "draft_lm_head_quantization, attention_backend and moe_backend",
            predicates.uses_gpu_speculation_option,
            remedy="Remove them from --speculative-config.",
        ),
        from_model("alibi", "ALiBi", predicates.uses_alibi),
        from_model(
            "value_head_size", "keys and values of two head sizes", predicates.has_other_value_size
        ),
        from_moe(
            "moe_scoring", "scores other than softmax or sigmoid", predicates.has_other_scores
        ),
        from_moe("moe_input_weights", "router weights on the input", predicates.has_weighted_input),
        from_moe(
            "moe_clamped_swiglu",
            "a clamped SwiGLU other than gpt-oss's",
            predicates.has_clamped_swiglu,
        ),
    ],
    Support(cuda=REJECTED, cpu=REJECTED): [
        Feature(
            "modelslim",
            "ModelSlim checkpoints",
            quantization.uses_modelslim,
            "--quantization ascend",
            remedy="Serve this checkpoint on an Ascend NPU, or the model in another format.",
        ),
    ],
    Support(npu=REJECTED): [
        from_quantization("asymmetric_int8", "int8 W8A8 quantisation with asymmetric inputs"),
        from_quantization("w4a16", "W4A16 quantisation (compressed-tensors)"),
        from_quantization("awq", "AWQ quantisation"),
        from_quantization("gptq", "4-bit GPTQ quantisation"),
        Feature(
            "data_parallel_draft_padding",
            "several draft tokens for more than 128 requests of an MoE model with data parallelism",
            predicates.exceeds_npu_draft_padding,
            remedy="Lower --max-num-seqs to 128.",
        ),
        # Only the last stage knows the sequence lengths that remain after a rejection.
        Feature(
            "pipeline_speculation",
            "speculative decoding with pipeline parallelism",
            lambda c: c.speculative_config and c.parallel_config.pipeline_parallel_size > 1,
            remedy="Use --tensor-parallel-size in place of --pipeline-parallel-size.",
        ),
        from_model(
            "float32", "float32", lambda m: m.dtype.itemsize != 2, remedy="Use --dtype bfloat16."
        ),
        # These three are limits of the NPU's attention operator.
        from_maximum("model_config.max_model_len", 262144),
        from_maximum("scheduler_config.max_num_batched_tokens", 65536),
        from_maximum("scheduler_config.max_num_seqs", 4096),
        Feature(
            "mla_draft_tokens",
            "MLA with more than 15 draft tokens, or 14 from a draft model",
            predicates.exceeds_npu_mla_queries,
            remedy="Lower num_speculative_tokens.",
        ),
        from_option("cache_config.enable_extensible_kv_cache", "an extensible KV cache"),
        Feature(
            "graph_environment",
            "graph capture with TASK_QUEUE_ENABLE=2 or ASCEND_LAUNCH_BLOCKING=1",
            predicates.has_npu_graph_conflict,
            remedy="Unset the variable, or set cudagraph_mode to NONE.",
        ),
    ],
    Support(full_step=False, mixed_batch=False): [
        from_parallel_size("pipeline"),
        from_model("pooling", "pooling models", lambda m: m.runner_type != "generate"),
        Feature(
            "kv_connector", "a KV connector", lambda c: c.kv_transfer_config, "--kv-transfer-config"
        ),
        Feature("auxiliary_outputs", "auxiliary outputs", lambda c: c.aux_output_config.enabled),
        Feature(
            "ec_connector",
            "an EC connector",
            lambda c: c.ec_transfer_config,
            "--ec-transfer-config",
        ),
        from_option("cache_config.kv_sharing_fast_prefill", "fast prefill for shared KV"),
        from_model("logits_processors", "custom logits processors", lambda m: m.logits_processors),
        from_variable("nan_count", "counting NaNs in logits", "VLLM_COMPUTE_NANS_IN_LOGITS"),
    ],
    Support(mixed_batch=False): [
        from_speculation("ngram", "n-grams"),
        from_speculation("draft_model", "a plain draft model"),
        from_speculation("eagle", "EAGLE or EAGLE-3"),
        from_speculation("mtp", "MTP"),
        # vLLM's MLA layer chooses its kernels by the batch's number of prefills.
        from_model("mla", "MLA", lambda m: m.use_mla),
        # A model's `forward` may depend on whether `embed_input_ids` has just merged an image.
        from_model("mm_inputs", "multimodal inputs", lambda m: m.supports_multimodal_inputs),
    ],
    # These restrict nothing. They have rows so that the docs name their tests.
    Support(): [
        from_parallel_size("tensor"),
        from_parallel_size("data"),
        from_option("parallel_config.enable_expert_parallel", "expert parallelism"),
        Feature("lora", "LoRA", lambda c: c.lora_config, "--enable-lora"),
        from_quantization("int8", "int8 W8A8 quantisation"),
        from_request("structured_output", "structured output and tool calls", "response_format"),
        from_request("bad_words", "bad words", "bad_words"),
        from_request("thinking_budget", "a thinking budget", "thinking_token_budget"),
    ],
}
