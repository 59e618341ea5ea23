"""Start compiling a decoder's kernels from the shapes in its config, before its weights load.

The calls are known for certain only after tracing and fusion. This predicts those of Llama-style
layers. A wrong prediction costs only compilation time, and a missing one is compiled later.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import ModelConfig

from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.tuning.selector import get_selection_mode
from vllm_plugin.devices.cuda.kernels.attention import list_start_tilings
from vllm_plugin.devices.cuda.kernels.launch import query_device
from vllm_plugin.devices.cuda.parallel_compile import compile_launches_in_background
from vllm_plugin.features.predicates import has_fp8_cache
from vllm_plugin.log import logger
from vllm_plugin.ops import fused
from vllm_plugin.ops.attention import DecodeBatch, Softmax
from vllm_plugin.ops.definition import FusedOp
from vllm_plugin.ops.kernel_set import KernelSet
from vllm_plugin.ops.rotary import PagedCache, RotaryInputs, RotaryOptions

MODEL_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3", "qwen3_moe"})
# On these compute capabilities, vLLM's default attention is one that the plugin does not replace.
FLASHINFER_CAPABILITIES = range(100, 110)


def start_layer_kernels(session: CompileSession) -> None:
    """Start compiling the layers' kernels, if the model is unquantised and of `MODEL_TYPES`."""
    config, model = session.config, session.config.model_config
    if config.quant_config or model.hf_config.model_type not in MODEL_TYPES:
        return
    if config.parallel_config.tensor_parallel_size > 1:  # A shard has other shapes and calls.
        return
    layer = _MetaLayer(model, session.kernels, config.scheduler_config.max_num_batched_tokens)
    is_timed = get_selection_mode(config, session.kernels, session.store) == "measured"

    def launch_kernels() -> None:
        try:
            if not has_fp8_cache(config):
                layer.launch_attention(is_timed)  # First: its kernels take longest to compile.
            layer.launch_matmuls()
        except Exception:
            logger.debug("Predicting the layers' calls raised:", exc_info=True)

    compile_launches_in_background(launch_kernels, session.report)


@dataclass
class _MetaLayer:
    """Calls each variant of a layer's kernels, on tensors that have no memory."""

    model: ModelConfig
    kernels: KernelSet
    max_tokens: int

    def launch_attention(self, is_timed: bool) -> None:
        """Launch decode attention, and the KV write with a cache and, for profiling, without.

        Args:
            is_timed: Whether kernel selection will need attention's start tilings too.
        """
        size, kv_heads = self.model.get_head_size(), self.model.get_total_num_kv_heads()
        has_norm = self.model.hf_config.model_type.startswith("qwen3")
        options = RotaryOptions(self.model.hf_config.rms_norm_eps * has_norm, False, size, False)
        softmax = Softmax(size**-0.5, self.model.get_sliding_window() or 0, 0.0)
        kv_cache = self._create_tensor(2, kv_heads, self.kernels.block_size, 2 * size)
        is_replaced = self.model.dtype.itemsize == 2
        is_replaced &= query_device().capability not in FLASHINFER_CAPABILITIES
        for count in self._list_token_counts(fused.ROPE_ATTENTION) if is_replaced else ():
            inputs, table = (
                self._create_inputs(count, has_norm),
                self._create_tensor(count, 2).int(),
            )
            batch = DecodeBatch(kv_cache, table[:, 0].long(), table, table.new_empty(count))
            output = self._create_tensor(*inputs.query.shape)
            arguments = inputs, options, softmax, output, batch
            for tiling in None, *(list_start_tilings(*arguments) if is_timed else ()):
                self.kernels.kernels[fused.ROPE_ATTENTION].run(*arguments, tiling=tiling)
        inputs = self._create_inputs(self.max_tokens, has_norm)
        slots = self._create_tensor(self.max_tokens).long()
        for cache in PagedCache(kv_cache, slots), PagedCache(None, None):
            self._run_kernel(fused.ROPE_KV_WRITE, inputs, options, cache)

    def launch_matmuls(self) -> None:
        """Launch the fused projections, and the kernels that surround the vendor's matmuls."""
        shape, create, run = self.model.hf_config, self._create_tensor, self._run_kernel
        hidden_size, mlp_size = shape.hidden_size, shape.intermediate_size
        query_size = shape.num_attention_heads * self.model.get_head_size()
        qkv_size = query_size + 2 * self.model.get_total_num_kv_heads() * self.model.get_head_size()
        qkv = (
            create(qkv_size, hidden_size),
            create(qkv_size) if shape.model_type == "qwen2" else None,
        )
        norm, rows = (create(hidden_size), shape.rms_norm_eps), create(self.max_tokens, hidden_size)
        is_dense = not self.model.is_moe
        for count in self._list_token_counts(fused.NORM_LINEAR):
            x = rows[:count]
            run(fused.NORM_LINEAR, x, *norm, *qkv)
            for width in [query_size, mlp_size] if is_dense else [query_size]:
                run(fused.LINEAR_ADD, create(count, width), create(hidden_size, width), None, x)
            if is_dense:
                run(fused.GATED_LINEAR, x, *norm, create(2 * mlp_size, hidden_size), None, "silu")
        run(fused.RMS_NORM, rows, *norm)
        run(fused.ADD_RMS_NORM, rows, rows, *norm)
        if is_dense:
            run(fused.SILU_MUL, create(self.max_tokens, 2 * mlp_size))

    def _create_inputs(self, count: int, has_norm: bool) -> RotaryInputs:
        size, kv_heads = self.model.get_head_size(), self.model.get_total_num_kv_heads()
        heads = self.model.hf_config.num_attention_heads, kv_heads, kv_heads
        query, key, value = self._create_tensor(count, sum(heads), size).split(heads, 1)
        # Transformers computes each token's angles, and vLLM's own models index a table.
        cos = sin = self._create_tensor(count, size)
        positions = None
        if not self.model.using_transformers_backend():
            (cos, sin), positions = cos.chunk(2, -1), self._create_tensor(count).long()
        weight = self._create_tensor(size) if has_norm else None
        return RotaryInputs(query, key, value, cos, sin, positions, weight, weight)

    def _create_tensor(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.model.dtype, device="meta")

    def _list_token_counts(self, op: FusedOp) -> list[int]:
        kernel = self.kernels.kernels[op]
        endpoints = () if kernel.disabled_reason else kernel.range_endpoints
        return sorted({min(end, self.max_tokens) for end in endpoints})

    def _run_kernel(self, op: FusedOp, *arguments: Any) -> None:
        self.kernels.kernels[op].run(*arguments)
