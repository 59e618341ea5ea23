"""The MoE op. The CPU's MoE layer calls it directly, outside the traced graph."""

import torch
from torch import Tensor

from vllm_plugin.ops import check_spec
from vllm_plugin.ops.activations import CLAMPED_SWIGLU, clamped_swiglu
from vllm_plugin.ops.check_spec import NUM_TOKENS, SAMPLE_WIDTH, CheckSpec, Sample
from vllm_plugin.ops.definition import FusedOp, infer_same
from vllm_plugin.ops.linear import gated_linear, linear

_ROUTING = Sample((NUM_TOKENS, 2), torch.float32), Sample((NUM_TOKENS, 2), torch.int32)
_WEIGHTS = Sample((5, 128, SAMPLE_WIDTH)), Sample((5, SAMPLE_WIDTH, 64))
_BIASES = Sample((5, 128)), Sample((5, SAMPLE_WIDTH))


def experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """Return, for each token, the sum of its experts' gated MLPs, weighted by `topk_weights`.

    `topk_weights` (float32) and `topk_ids` (int32) are `[tokens, top_k]`, on any device. The id -1
    stands for another rank's expert, which adds nothing.
    `gate_up` and `down` are `[experts, outputs, inputs]`, and their biases `[experts, outputs]`.
    `activation` is a key of `ACTIVATIONS`, or `CLAMPED_SWIGLU`. Each matmul's result is rounded.
    """
    output = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in topk_ids[topk_ids != -1].unique().tolist():
        tokens, ranks = (topk_ids == expert).nonzero(as_tuple=True)
        weights, tokens = topk_weights[tokens, ranks, None].to(x.device), tokens.to(x.device)
        biases = [None if bias is None else bias[expert] for bias in (gate_up_bias, down_bias)]
        if activation == CLAMPED_SWIGLU:
            hidden = clamped_swiglu(linear(x[tokens], gate_up[expert], biases[0]))
        else:
            hidden = gated_linear(x[tokens], None, 0.0, gate_up[expert], biases[0], activation)
        output.index_add_(0, tokens, linear(hidden, down[expert], biases[1]).float() * weights)
    return output.to(x.dtype)


def _route_tokens(arguments: check_spec.Arguments, context: check_spec.CheckContext) -> None:
    """Set `topk_ids` so that the last expert has 15 of 16 tokens, and the first has none."""
    (num_tokens, top_k), generator = arguments["topk_ids"].shape, context.generator
    shape = num_tokens, len(arguments["down"])
    scores = torch.rand(shape, generator=generator, device=generator.device)
    scores[:, 0], scores[:, -1], scores[1::16, -1] = -2, 2, -1
    arguments["topk_ids"] = scores.topk(top_k).indices.int()


_SAMPLES = check_spec.SAMPLE_ROWS, *_ROUTING, *_WEIGHTS, "gelu_tanh", *_BIASES
_CHECK = CheckSpec(_SAMPLES, _route_tokens)
EXPERTS = FusedOp("experts", experts, infer_same, _CHECK)
