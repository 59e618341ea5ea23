"""Every fused op's constant in one namespace, which is part of the public rule API."""

# ruff: noqa: F403
from vllm_plugin.ops.activations import *
from vllm_plugin.ops.all_reduce import *
from vllm_plugin.ops.attention import *
from vllm_plugin.ops.block_fp8 import *
from vllm_plugin.ops.definition import *
from vllm_plugin.ops.fp8 import *
from vllm_plugin.ops.gated_attention import *
from vllm_plugin.ops.gated_delta import *
from vllm_plugin.ops.grouped_int8 import *
from vllm_plugin.ops.int4 import *
from vllm_plugin.ops.int8 import *
from vllm_plugin.ops.latent_attention import *
from vllm_plugin.ops.linear import *
from vllm_plugin.ops.lora import *
from vllm_plugin.ops.moe import *
from vllm_plugin.ops.moe_decode import *
from vllm_plugin.ops.mrope import *
from vllm_plugin.ops.norms import *
from vllm_plugin.ops.quantized_outputs import *
from vllm_plugin.ops.rotary import *
from vllm_plugin.ops.sampling import *
from vllm_plugin.ops.sandwich_linear import *
from vllm_plugin.ops.sequence_parallel import *
from vllm_plugin.ops.w8a8 import *
