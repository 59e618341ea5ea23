"""For each rule, computations that it matches, with a hook on every tensor and constant."""

import math
import operator

import torch
from torch.nn.functional import gelu, layer_norm, linear, silu
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

from tests.support.attention_layer import HEAD_SIZE, NUM_HEADS, NUM_KV_HEADS, NUM_TOKENS, QKV_SIZES
from vllm_plugin.ops.fp8 import FP8_DTYPE

WIDTH = 32
vllm_ir, splice = torch.ops.vllm_ir, torch.ops.splice
ROW_SHAPES = {"x": [WIDTH], "residual": [WIDTH], "gate_up": [2 * WIDTH], "qkv": [sum(QKV_SIZES)]}
ROW_SHAPES |= {"cos": [HEAD_SIZE // 2], "sin": [HEAD_SIZE // 2], "parallel": [WIDTH]}
ROW_SHAPES |= {"full_cos": [HEAD_SIZE], "full_sin": [HEAD_SIZE]}
WEIGHT_SHAPES = {
    "all_q_weight": [QKV_SIZES[0]],
    "all_k_weight": [QKV_SIZES[1]],
    "norm_weight": [WIDTH],
    "inner_weight": [WIDTH],
    "bias": [WIDTH],
    "sum_scale": [1],
    "weight": [WIDTH, WIDTH],
    "gate_up_weight": [2 * WIDTH, WIDTH],
    "q_weight": [HEAD_SIZE],
    "k_weight": [HEAD_SIZE],
    "cos_sin_cache": [20, HEAD_SIZE],
    "inv_freq": [HEAD_SIZE // 2],
}


def create_operands():
    """Return every operand of the variants by name, with the same values at each call."""
    torch.manual_seed(0)
    operands = {name: torch.randn(NUM_TOKENS, *shape) for name, shape in ROW_SHAPES.items()}
    operands |= {name: 0.3 * torch.randn(shape) for name, shape in WEIGHT_SHAPES.items()}
    for name in "weight", "gate_up_weight":
        operands[f"fp8_{name}"] = (50 * operands[name]).to(FP8_DTYPE).t()
    return operands | {
        "scale": torch.tensor([0.02]),
        "channel_scales": torch.full([WIDTH], 0.02),
        "inverse_scale": torch.tensor([50.0]),
        "positions": torch.tensor([3, 0, 19, 7, 7]),
    }


class ModelOps:
    """The ops from which the variants are composed. Each method is named for the op that it runs.

    Args:
        operands: The result of `create_operands`.
        tensor_hook: Receives every operand and intermediate, and returns the tensor to use.
        constant_hook: The same for every constant.
        attention: vLLM's attention layer.
    """

    def __init__(self, operands, tensor_hook, constant_hook, attention):
        self.operands, self.attention = operands, attention
        self.hook, self.constant_hook = tensor_hook, constant_hook

    def __getitem__(self, name):
        return self.hook(self.operands[name])

    def get_norm_weight(self, name, kind):
        """Return the weight `name`, plus one in float32 if `kind` is "offset", as in Gemma."""
        weight = self[name]
        return self.hook(weight.float() + self.constant_hook(1.0)) if kind == "offset" else weight

    def norm(self, x, kind="rms", name="norm_weight"):
        weight, eps = self.get_norm_weight(name, kind), self.constant_hook(0.05)
        if kind == "layer":
            return self.hook(layer_norm(x, (WIDTH,), weight, self["bias"], eps))
        return self.hook(vllm_ir.rms_norm.default(x, weight, eps, None))

    def decomposed_norm(self, x, is_centered=True):
        """Apply Cohere's LayerNorm, or its RMSNorm if not `is_centered`, with elementwise ops."""
        hook, constant, rows = self.hook, self.constant_hook, self.hook(x.to(torch.float32))
        if is_centered:
            rows = hook(rows - hook(rows.mean(constant(-1), keepdim=True)))
        variance = hook(rows.pow(constant(2)).mean(constant(-1), keepdim=True))
        normalized = hook(rows * torch.rsqrt(variance + constant(0.05)))
        return hook(hook(self["norm_weight"].to(torch.float32) * normalized).to(x.dtype))

    def add_norm(self, x, kind="rms"):
        residual, weight = self["residual"], self.get_norm_weight("norm_weight", kind)
        eps = self.constant_hook(0.05)
        normed, residual_sum = vllm_ir.fused_add_rms_norm.default(x, residual, weight, eps, None)
        self.hook(residual_sum)
        return self.hook(normed)

    def add(self, x):
        return self.hook(self["residual"] + x)

    def scale(self, x):
        return self.hook(x * self.constant_hook(0.22))

    def linear(self, x, name="weight"):
        return self.hook(linear(x, self[name], self["bias"] if name == "weight" else None))

    def fp8_linear(self, x, name="fp8_weight"):
        values, scale = splice.fp8_quantize.default(x, None)
        args = self.operands[name], self.hook(scale), self.operands["scale"]
        return self.hook(splice.fp8_matmul.default(values, *args, torch.float32, None))

    def quantize(self, x):
        return splice.quantize.default(x, self["channel_scales"], self["inverse_scale"])

    def act_mul(self, gate_up, activation=silu):
        gate = self.hook(activation(self.hook(gate_up[..., :WIDTH])))
        return self.hook(gate * self.hook(gate_up[..., WIDTH:]))

    def gate_heads(self, x):
        """Multiply `x` by the sigmoid of the second half of each of four heads, as in Qwen3.5."""
        gate = self.hook(self.hook(self["gate_up"].view(len(x), 4, -1)).chunk(2, -1)[1])
        return self.hook(x * self.hook(torch.sigmoid(self.hook(gate.reshape(len(x), -1)))))

    def gelu(self, x):
        """Apply the tanh approximation of GELU with elementwise ops."""
        hook, constant = self.hook, self.constant_hook
        scale = constant(math.sqrt(2 / math.pi))
        inner = scale * hook(x + constant(0.044715) * torch.pow(hook(x), constant(3.0)))
        return hook(constant(0.5) * x * hook(constant(1.0) + torch.tanh(inner)))

    def cos_sin(self, is_converted=True):
        """Return RoPE's cos and sin, computed as in Transformers."""
        half = self.hook(self["positions"][..., None].float() * self["inv_freq"])
        angles = self.hook(torch.cat((half, half), dim=-1))
        cos = self.hook(angles.cos() * self.constant_hook(1.5))
        sin = self.hook(angles.sin() * self.constant_hook(1.5))
        return [x.to(dtype=torch.float32) if is_converted else x for x in (cos, sin)]

    def rope_attention(self, norm_kind=None, decomposed=False, normalizes_value=False):
        """Apply the q and k norms of `norm_kind`, if any, then RoPE and attention."""
        hook = self.hook
        q, k, v = self["qkv"].split(QKV_SIZES, -1)
        if norm_kind:
            q = self.norm(hook(q.view(-1, NUM_HEADS, HEAD_SIZE)), norm_kind, "q_weight").flatten(1)
            k = hook(k.view(-1, NUM_KV_HEADS, HEAD_SIZE))
            k = self.norm(k, norm_kind, "k_weight").flatten(1)
        if decomposed:
            q, k = self.decomposed_rope(q), self.decomposed_rope(k)
        else:
            q, k = vllm_ir.rotary_embedding.default(
                self["positions"], q, k, HEAD_SIZE, self["cos_sin_cache"], True
            )
        if normalizes_value:
            v = hook(v.view(-1, NUM_KV_HEADS, HEAD_SIZE))
            v = hook(vllm_ir.rms_norm.default(v, None, self.constant_hook(0.05), None)).flatten(1)
        return self.attention(hook(q), hook(k), hook(v))

    def query_rope(self):
        """Apply the q norm and RoPE, and attend to a cache that this layer does not write."""
        q = self.hook(self["qkv"][:, : QKV_SIZES[0]].view(-1, NUM_HEADS, HEAD_SIZE))
        args = self.norm(q, "rms", "q_weight").flatten(1), HEAD_SIZE, self["cos_sin_cache"], True
        q = vllm_ir.rotary_embedding_query_only.default(self["positions"], *args)
        return self.attention(self.hook(q), None, None)

    def per_layer_gate(self):
        """Return Gemma 4's gated per-layer embedding, and the residual sum before it."""
        residual_sum = self.add(self.norm(self["x"]))
        gate = gelu(self.linear(residual_sum, "gate_up_weight"), approximate="tanh")
        return self.hook(gate) * self["gate_up"], residual_sum * 2

    def transformers_rope_attention(self, is_interleaved_qkv=False):
        """Apply RoPE and attention as OLMo 2 does, or if `is_interleaved_qkv` as GPT-NeoX does."""
        hook, qkv = self.hook, self["qkv"][None]
        if is_interleaved_qkv:  # Each KV head's two queries, key and value are adjacent.
            groups = hook(qkv.view(1, -1, NUM_KV_HEADS, 4 * HEAD_SIZE).transpose(1, 2))
            k, v = groups[..., 2 * HEAD_SIZE :].chunk(2, -1)
            q = hook(qkv.view(1, -1, NUM_HEADS, 2 * HEAD_SIZE).transpose(1, 2))[..., :HEAD_SIZE]
            v = v.transpose(1, 2)
        else:
            q, k, v = qkv.split(QKV_SIZES, -1)
            q, k = self.norm(hook(q), name="all_q_weight"), self.norm(hook(k), name="all_k_weight")
            q, k = (x.view(*x.shape[:2], -1, HEAD_SIZE).transpose(1, 2) for x in (q, k))
        cos, sin = self["full_cos"][None, None], self["full_sin"][None, None]

        def rotate_heads(x):
            first, second = x.chunk(2, -1)
            rotated = hook(x * cos + torch.cat((-second, first), -1) * sin)
            return hook(rotated.to(x.dtype)).transpose(1, 2)

        operands = rotate_heads(hook(q)), rotate_heads(hook(k)), hook(v)
        return self.attention(*(hook(x.reshape(qkv.shape[1], -1)) for x in operands))

    def decomposed_rope(self, flat):
        """Rotate the `[num_tokens, width]` tensor `flat` with elementwise ops instead of one op."""
        x = self.hook(flat.view(len(flat), -1, HEAD_SIZE))
        rotated = ApplyRotaryEmb.forward_static(x[..., :HEAD_SIZE], self["cos"], self["sin"])
        return torch.cat((self.hook(rotated), x[..., HEAD_SIZE:]), dim=-1).reshape(flat.shape)


fp8_quantize, dynamic_quantize = splice.fp8_quantize.default, splice.dynamic_quantize.default

# A rule's name, and a function of a ModelOps that the rule matches once.
VARIANTS = [
    ("rope_kv_write", lambda o: o.rope_attention()),
    ("rope_kv_write", lambda o: o.rope_attention(decomposed=True)),
    ("qk_norm_rope_kv_write", lambda o: o.rope_attention("rms", decomposed=True)),
    ("qk_norm_rope_kv_write", lambda o: o.rope_attention("offset")),
    ("rope_attention", lambda o: o.rope_attention("rms")),
    ("rope_angles", lambda o: o.cos_sin()),
    ("rope_angles", lambda o: o.cos_sin(is_converted=False)),
    ("rope_kv_write", lambda o: o.transformers_rope_attention(is_interleaved_qkv=True)),
    ("qk_norm_rope_kv_write", lambda o: o.transformers_rope_attention()),
    ("fp8_linear_add", lambda o: o.add(o.fp8_linear(o["x"]))),
    ("fp8_gated_linear", lambda o: o.act_mul(o.fp8_linear(o.norm(o["x"]), "fp8_gate_up_weight"))),
    ("fp8_linear", lambda o: o.fp8_linear(o.norm(o["x"]))),
    ("add_rms_norm_fp8", lambda o: fp8_quantize(o.add_norm(o["x"]), None)),
    ("act_mul_fp8", lambda o: fp8_quantize(o.act_mul(o["gate_up"], gelu), None)),
    ("add_rms_norm_quantize", lambda o: o.quantize(o.norm(o.add(o["x"])))),
    ("add_rms_norm_dynamic_quantize", lambda o: dynamic_quantize(o.add_norm(o["x"]))),
    ("silu_mul_quantize", lambda o: o.quantize(o.act_mul(o["gate_up"]))),
    ("silu_mul_dynamic_quantize", lambda o: dynamic_quantize(o.act_mul(o["gate_up"]))),
    ("linear_add", lambda o: o.add_norm(o.linear(o["x"]))),
    ("linear_add", lambda o: o.add(o.scale(o.linear(o["x"])))),
    ("sandwich_norm", lambda o: o.add_norm(o.norm(o["x"], "offset", "inner_weight"), "offset")),
    ("sandwich_norm", lambda o: o.norm(o.add(o.norm(o["x"], "rms", "inner_weight")))),
    (
        "sandwich_norm",
        lambda o: o.norm(o.hook(o.add(o.norm(o["x"], "rms", "inner_weight")) * o["sum_scale"])),
    ),
    (
        "sandwich_linear",
        lambda o: o.linear(o.add_norm(o.norm(o["x"], "rms", "inner_weight")), "gate_up_weight"),
    ),
    ("per_layer_gate", lambda o: o.per_layer_gate()),
    ("query_rope", lambda o: o.query_rope()),
    ("qk_norm_rope_kv_write", lambda o: o.rope_attention("rms", normalizes_value=True)),
    ("scaled_add_norm", lambda o: o.norm(o.add(o.scale(o["x"])))),
    ("add_norm", lambda o: o.norm(o.add(o["x"]), "layer")),
    ("add_norm", lambda o: o.add_norm(o["x"], "offset")),
    ("add_norm", lambda o: o.decomposed_norm(o.add(o.hook(o["x"] + o["parallel"])))),
    ("add_rms_norm", lambda o: o.norm(o.add(o["x"]))),
    ("norm_add", lambda o: o.add(o.norm(o["x"]))),
    (
        "gated_linear",
        lambda o: o.act_mul(o.linear(o.norm(o["x"], "offset"), "gate_up_weight"), o.gelu),
    ),
    ("gelu_linear", lambda o: o.gelu(o.linear(o.norm(o["x"], "layer")))),
    ("norm_linear", lambda o: o.linear(o.norm(o["x"]))),
    ("norm_linear", lambda o: o.linear(o.decomposed_norm(o["x"], is_centered=False))),
    ("silu_mul", lambda o: o.act_mul(o["gate_up"])),
    ("sigmoid_mul", lambda o: o.gate_heads(o["x"])),
    ("gelu_mul", lambda o: o.act_mul(o["gate_up"], gelu)),
    ("gelu", lambda o: o.gelu(o["x"])),
    ("norm", lambda o: o.norm(o["x"], "layer")),
    ("rms_norm", lambda o: o.norm(o["x"])),
    ("scaled_add", lambda o: o.add(o.scale(o["x"]))),
    ("scaled_add", lambda o: o.add(operator.imul(o.hook(o["x"].neg()), o.constant_hook(2.5)))),
    ("linear", lambda o: o.linear(o["x"])),
]
