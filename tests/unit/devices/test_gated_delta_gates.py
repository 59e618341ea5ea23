"""With AWQ or GPTQ, vLLM replicates a Gated DeltaNet layer's gates. Each rank takes its heads."""

from contextlib import ExitStack
from unittest.mock import patch

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context

from tests.support.gated_delta import HYBRID_SHAPES
from tests.support.marks import cpu_only
from vllm_plugin.devices.gated_delta import GatedDeltaNet

pytestmark = cpu_only
PREFIX = "model.layers.0.linear_attn"


def test_the_second_rank_gets_the_gates_of_the_second_half_of_the_heads(model, configure):
    config = configure(model_directory=model("qwen3_5_text", **HYBRID_SHAPES["qwen3_5_text"]))
    group = parallel_state.GroupCoordinator.__new__(parallel_state.GroupCoordinator)
    group.world_size, group.rank_in_group = 2, 1
    with ExitStack() as stack:
        stack.enter_context(patch.object(parallel_state, "_TP", group))
        stack.enter_context(patch.object(GatedDeltaNet, "maybe_disable_tp", lambda *_: True))
        stack.enter_context(set_current_vllm_config(config))
        shape = config.model_config.hf_text_config
        layer = GatedDeltaNet(shape, config, PREFIX, reduce_results=False).requires_grad_(False)
        gate_weight = layer.in_proj_ba.weight.normal_()
        calls = []
        layer.run_batch = lambda qkvz, ba, *_: calls.append(ba)
        x = torch.randn(3, shape.hidden_size, dtype=gate_weight.dtype)
        with set_forward_context({PREFIX: object()}, config):
            layer(x)
    # The weight has the rows of `b` for four heads, then those of `a`.
    torch.testing.assert_close(calls, [x @ gate_weight[[2, 3, 6, 7]].T])
