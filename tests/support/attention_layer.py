"""vLLM's attention layer on the CPU, with a batch and a KV cache, for the RoPE rules."""

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention

from tests.support.graphs import LARGE, assert_tensors_close, fuse_function
from vllm_plugin.devices.cpu.attention import PagedMetadata

NUM_TOKENS, NUM_HEADS, NUM_KV_HEADS, HEAD_SIZE = 5, 4, 2, 16
QKV_SIZES = [NUM_HEADS * HEAD_SIZE, NUM_KV_HEADS * HEAD_SIZE, NUM_KV_HEADS * HEAD_SIZE]


class AttentionLayer:
    """One attention layer. `model` is the fixture that creates checkpoints.

    The `options` are further arguments of vLLM's layer.
    """

    def __init__(self, model, dtype=torch.float32, **options):
        from vllm.config import ModelConfig
        from vllm.utils.torch_utils import set_default_torch_dtype

        self.config = VllmConfig(ModelConfig(model("qwen3"), dtype=dtype, skip_tokenizer_init=True))
        with set_current_vllm_config(self.config), set_default_torch_dtype(dtype):
            self.attention = Attention(
                NUM_HEADS, HEAD_SIZE, 0.25, NUM_KV_HEADS, prefix="layers.0.attn", **options
            )
        self.dtype, self.kernels = dtype, None
        self.cache_dtype = self.attention.kv_cache_torch_dtype

    def create_metadata(self, *tables):
        """Return the backend's metadata for a block table, query starts and sequence lengths."""
        metadata = PagedMetadata(*tables)
        metadata.max_query_len = NUM_TOKENS  # CUDA's metadata has this field.
        return metadata

    def run_step(self, step, slot_mapping=(8, 9, 10, 11, 4)):
        """Call `step` in a forward context with a new KV cache. Return its result and the cache."""
        cache = self.attention.kv_cache = torch.ones(
            3, NUM_KV_HEADS, 4, 2 * HEAD_SIZE, dtype=self.cache_dtype
        )
        metadata = self.create_metadata(
            *(torch.tensor(x, dtype=torch.int32) for x in ([[2, 1]], [0, NUM_TOKENS], [NUM_TOKENS]))
        )
        slot_mappings = (
            {} if slot_mapping is None else {"layers.0.attn": torch.tensor(slot_mapping)}
        )
        with set_forward_context(
            {"layers.0.attn": metadata}, self.config, slot_mapping=slot_mappings
        ):
            return step(), cache

    def fuse_variant(self, variant, cache_width=HEAD_SIZE, **options):
        """Trace and fuse `variant(attention, *random_inputs, **options)`.

        `cache_width` is the last dimension of `cos_sin_cache`, which is vLLM's rotary dimension.
        """
        torch.manual_seed(0)
        shapes = (
            (NUM_TOKENS, sum(QKV_SIZES)),
            (NUM_TOKENS, HEAD_SIZE),
            (NUM_TOKENS, HEAD_SIZE),
            (20, cache_width),
            (HEAD_SIZE,),
        )
        args = [torch.randn(shape).to(self.dtype) for shape in (*shapes, (HEAD_SIZE,))]
        args.append(torch.tensor([3, 0, 19, 7, 7]))
        layers = self.config.compilation_config.static_forward_context

        def run_variant(*args):
            return variant(self.attention, *args, **options)

        dynamic = {0: 0, 1: 0, 2: 0, 6: 0}
        return self.run_step(
            lambda: fuse_function(
                run_variant, args, dynamic, compile_range=LARGE, layers=layers, kernels=self.kernels
            )
        )[0]

    def assert_matches_unfused(self, result, **options):
        """Assert that fusion kept the outputs and the KV cache, and return that cache."""
        outputs, cache = self.run_step(result.run, **options)
        expected, expected_cache = self.run_step(result.run_unfused, **options)
        assert_tensors_close([*outputs, cache], [*expected, expected_cache])
        return cache
