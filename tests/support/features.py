"""Deployments that use the rows of the feature table, with the expected outcome on each device."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple
from unittest.mock import patch

import pytest
from pydantic import ValidationError

from tests.support.architectures import SHAPES
from tests.support.models import SHAPE
from tests.support.w8a8 import create_quantization_config
from vllm_plugin.patches.start_errors import UnsupportedError

EMPTY = MappingProxyType({})


class Deployment(NamedTuple):
    """A model and engine options, and what each device must do with them.

    Attributes:
        options: Arguments of `EngineArgs`.
        family: The model type in Transformers.
        shape: Changes to `models.SHAPE`.
        environment: Environment variables.
        cuda_fallback: The code of the feature for which an H100 falls back, if it does.
        rejected: The codes that both the CPU and the NPU reject.
        cpu_rejected, npu_rejected: The codes that only this device rejects.
        full_step_key: The key in the report's `steps.ordinary`, if full-step graphs are excluded.
    """

    options: Mapping[str, object] = EMPTY
    family: str = "qwen3"
    shape: Mapping[str, object] = EMPTY
    environment: Mapping[str, str] = EMPTY
    cuda_fallback: str | None = None
    rejected: Sequence[str] = ()
    cpu_rejected: Sequence[str] = ()
    npu_rejected: Sequence[str] = ()
    full_step_key: str | None = None

    def get_rejected_codes(self, device_name):
        """Return the codes that the platform `device_name` must reject."""
        device_codes = {"cpu": self.cpu_rejected, "npu": self.npu_rejected}[device_name]
        return {*self.rejected, *device_codes}


def define_vllm_only(code, options=EMPTY, **fields):
    """Return a deployment for which CUDA falls back, and which the other devices reject."""
    return Deployment(options, cuda_fallback=code, rejected=[code], **fields)


MOE = {"family": "qwen3_moe", "shape": SHAPES["qwen3_moe"]}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MLA_SHAPE = {"kv_lora_rank": 512, "q_lora_rank": None, "num_key_value_heads": 4}
LORA = {"enable_lora": True}
EXPERT_PARALLEL = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [8, 12, 12]}
DRAFT_MODEL = {"num_speculative_tokens": 2, "method": "draft_model"}
SUFFIX = {"num_speculative_tokens": 2, "method": "suffix"}
NGRAM = {"num_speculative_tokens": 2, "method": "ngram", "prompt_lookup_max": 3}
MTP = {"num_speculative_tokens": 2, "method": "mtp"}
DEPLOYMENTS = {
    "dense": Deployment(),
    "moe": Deployment(**MOE),
    "encoder embeddings": Deployment(
        {"runner": "pooling", "max_model_len": 256},
        family="bert",
        full_step_key="a model that does not generate",
    ),
    "m-rope": Deployment(shape={"rope_parameters": MROPE}),
    "multimodal": Deployment(family="qwen2_vl"),
    "encoder-decoder": define_vllm_only(
        "encoder_decoder", family="whisper", full_step_key="inputs other than tokens"
    ),
    "mla": Deployment(family="deepseek_v3", shape=MLA_SHAPE),
    "sparse mla": define_vllm_only(
        "sparse_mla",
        family="deepseek_v3",
        shape=MLA_SHAPE | {"index_topk": 64},
        full_step_key="latent attention",
    ),
    "other mla": define_vllm_only(
        "other_mla", family="longcat_flash", full_step_key="latent attention"
    ),
    "quantized mla": Deployment(
        {"quantization": "fp8_per_tensor"},
        family="deepseek_v3",
        shape=MLA_SHAPE,
        rejected=["quantized_mla", "fp8_moe"],
    ),
    "state-space": define_vllm_only(
        "state_space", family="mamba2", shape={"num_heads": 6}, full_step_key="state-space layers"
    ),
    "hybrid": define_vllm_only(
        "state_space", family="falcon_h1", full_step_key="state-space layers"
    ),
    "gated deltanet": Deployment(family="qwen3_next"),
    "qwen3.5": Deployment(family="qwen3_5_text"),
    "qwen3.5 in fp8": Deployment(
        {"quantization": "fp8_per_tensor"},
        family="qwen3_5_text",
        rejected=["quantized_gated_delta", "fp8"],
    ),
    "fp8": Deployment({"quantization": "fp8_per_tensor"}, rejected=["fp8"]),
    "int8": Deployment(
        shape={"quantization_config": create_quantization_config()},
    ),
    "asymmetric int8": Deployment(
        shape={"quantization_config": create_quantization_config(symmetric=False)},
        npu_rejected=["asymmetric_int8"],
    ),
    "block fp8": Deployment({"quantization": "fp8_per_block"}, rejected=["block_fp8"]),
    "another format": define_vllm_only("other_quantization", {"quantization": "nvfp4_weight_only"}),
    "fp8 moe": Deployment({"quantization": "fp8_per_tensor"}, rejected=["fp8_moe"], **MOE),
    "block fp8 moe": Deployment(
        family="qwen3_moe",
        shape=MOE["shape"] | {"quantization_config": BLOCK_FP8},
        rejected=["fp8_moe"],
    ),
    "int8 moe": Deployment(
        rejected=["quantized_moe"],
        family="qwen3_moe",
        shape=MOE["shape"] | {"quantization_config": create_quantization_config()},
    ),
    "gpt-oss in mxfp4": Deployment(
        {"dtype": "bfloat16"},
        family="gpt_oss",
        shape=SHAPES["gpt_oss"] | {"quantization_config": {"quant_method": "mxfp4"}},
    ),
    "fp8 kv cache": Deployment({"kv_cache_dtype": "fp8"}, rejected=["cache_dtype"]),
    "int8 kv cache": define_vllm_only(
        "other_cache_dtype", {"kv_cache_dtype": "int8_per_token_head"}
    ),
    "mla with an fp8 kv cache": Deployment(
        {"kv_cache_dtype": "fp8"},
        family="deepseek_v3",
        shape=MLA_SHAPE,
        cuda_fallback="other_cache_dtype",
        rejected=["other_cache_dtype", "cache_dtype"],
    ),
    "lora": Deployment(LORA),
    "lora on moe attention": Deployment(LORA | {"lora_target_modules": ["qkv_proj"]}, **MOE),
    "lora on experts": define_vllm_only("lora_experts", LORA, **MOE, full_step_key="LoRA"),
    "lora with pooling": define_vllm_only(
        "lora_layers", LORA | {"runner": "pooling"}, full_step_key="LoRA"
    ),
    "sharded lora": define_vllm_only(
        "lora_options", LORA | {"fully_sharded_loras": True}, full_step_key="LoRA"
    ),
    "draft model": Deployment({"speculative_config": DRAFT_MODEL}),
    "ngram": Deployment({"speculative_config": NGRAM}),
    "block verification": Deployment(
        {"speculative_config": NGRAM | {"rejection_sample_method": "block"}},
        rejected=["speculation_option"],
    ),
    "mla with many draft tokens": Deployment(
        {"speculative_config": NGRAM | {"num_speculative_tokens": 16}},
        family="deepseek_v3",
        shape=MLA_SHAPE,
        npu_rejected=["mla_draft_tokens"],
    ),
    "suffix decoding": define_vllm_only(
        "other_speculation", {"speculative_config": SUFFIX}, full_step_key="speculative decoding"
    ),
    "batch invariance": define_vllm_only(
        "batch_invariance", environment={"VLLM_BATCH_INVARIANT": "1"}
    ),
    "weight offloading": define_vllm_only("weight_offloading", {"cpu_offload_gb": 1}),
    "breakable graphs": define_vllm_only(
        "breakable_graphs", environment={"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
    ),
    "tensor parallel": Deployment({"tensor_parallel_size": 2}),
    "pipeline parallel": Deployment(
        {"pipeline_parallel_size": 2},
        full_step_key="pipeline or context parallelism",
    ),
    "data parallel": Deployment({"data_parallel_size": 2}),
    "data parallel moe": Deployment(
        {"data_parallel_size": 2},
        cuda_fallback="moe_data_parallel",
        full_step_key="experts across data-parallel ranks",
        **MOE,
    ),
    "data parallel draft model": Deployment(
        {"data_parallel_size": 2, "speculative_config": DRAFT_MODEL},
        cuda_fallback="moe_data_parallel",
        rejected=["data_parallel_draft_model"],
        full_step_key="experts across data-parallel ranks",
        **MOE,
    ),
    "data parallel mtp": Deployment(
        {"data_parallel_size": 2, "max_num_seqs": 129, "speculative_config": MTP},
        family="glm4_moe",
        shape=SHAPES["glm4_moe"] | {"num_nextn_predict_layers": 1},
        cuda_fallback="moe_data_parallel",
        npu_rejected=["data_parallel_draft_padding"],
        full_step_key="experts across data-parallel ranks",
    ),
    "four kinds of parallelism": Deployment(
        EXPERT_PARALLEL | {"data_parallel_size": 2, "pipeline_parallel_size": 2},
        cuda_fallback="moe_data_parallel",
        rejected=["sharded_pipeline"],
        full_step_key="experts across data-parallel ranks",
        **MOE,
    ),
    "pipeline speculation": Deployment(
        {"pipeline_parallel_size": 2, "speculative_config": NGRAM},
        npu_rejected=["pipeline_speculation"],
        full_step_key="pipeline or context parallelism",
    ),
    "expert parallel": Deployment(EXPERT_PARALLEL, **MOE),
    "round-robin experts": Deployment(
        EXPERT_PARALLEL | {"expert_placement_strategy": "round_robin"},
        rejected=["expert_placement_strategy"],
        **MOE,
    ),
    "another all-to-all": Deployment(
        EXPERT_PARALLEL | {"all2all_backend": "deepep_low_latency"},
        rejected=["all2all_backend"],
        **MOE,
    ),
    "ray": Deployment(
        {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"},
    ),
}


def save_config(deployment, directory):
    """Write the `config.json` of the deployment's model, and no weights."""
    import transformers
    from transformers.models.auto import modeling_auto

    family = deployment.family
    is_composite = family in ("gemma3", "qwen2_vl", "whisper")
    shape = {} if is_composite else SHAPE | dict(deployment.shape)
    config = transformers.AutoConfig.for_model(family, **shape)
    tables = (
        {"bert": "BertModel", "whisper": "WhisperForConditionalGeneration"},
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    )
    config.architectures = [next(table[family] for table in tables if family in table)]
    config.save_pretrained(directory)


def create_vllm_config(deployment, directory):
    """Return the `VllmConfig` of `deployment`, built from a model directory without weights."""
    from vllm import EngineArgs

    save_config(deployment, directory)
    options = {"skip_tokenizer_init": True, "dtype": "bfloat16"} | dict(deployment.options)
    if options.get("speculative_config") == DRAFT_MODEL:
        options["speculative_config"] = DRAFT_MODEL | {"model": str(directory)}
    with patch.dict(os.environ, deployment.environment):
        return EngineArgs(str(directory), **copy.deepcopy(options)).create_engine_config()


@contextmanager
def expect_rejection(*codes, match=None):
    """Assert that building a `VllmConfig` raises UnsupportedError for exactly the feature `codes`.

    Pydantic wraps the error in a ValidationError. An error from outside the table has no codes.
    """
    with pytest.raises(ValidationError, match=match) as raised:
        yield
    error = raised.value.errors()[0]["ctx"]["error"]
    assert isinstance(error, UnsupportedError), error
    assert set(getattr(error, "codes", ())) == set(codes), error
