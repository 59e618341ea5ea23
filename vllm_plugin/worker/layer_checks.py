"""Self-check the kernels that the LM head and other layers call outside a compiled graph."""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import nn

from vllm_plugin.compiler.self_check import Call, Case
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.config import get_resolved_settings
from vllm_plugin.fusion.rules import dense
from vllm_plugin.ops.definition import OPS_BY_NAME
from vllm_plugin.ops.kernel_set import Kernel
from vllm_plugin.ranks import gather_all_ranks
from vllm_plugin.worker import lm_head
from vllm_plugin.worker.lm_head_selection import select_head_kernel


@torch.inference_mode()
def check_layer_kernels(
    session: CompileSession, model: nn.Module, lm_head_kernel: Kernel | None, calls: Iterable[Call]
) -> None:
    """Check `lm_head_kernel` and `calls`, and give the LM head that kernel while it is enabled.

    Call on every rank after the model has loaded. An op that fails here on any rank is disabled
    in the compiled graphs too, and the LM head loses its kernel if `linear` fails in one of those.
    The calls of each layer that has a method `get_fused_calls` are checked too.
    """
    self_check = session.self_check
    with session.report.time_phase("self_check"):
        cases: list[Case] = []
        getters = (getattr(layer, "get_fused_calls", list) for layer in model.modules())
        for call in dict.fromkeys(chain(calls, *(get_calls() for get_calls in getters))):
            max_tokens = session.kernels.kernels[OPS_BY_NAME[call[0]]].max_tokens
            cases += self_check.create_cases(call, 1, max_tokens, {})
        disabled_rules = get_resolved_settings(session.config).disabled_rules
        if lm_head_kernel is not None and dense.LINEAR.name not in disabled_rules:
            lm_head_kernel = select_head_kernel(session, model, lm_head_kernel)
            cases += lm_head.create_cases(model, lm_head_kernel)
            # The listeners outlive the worker's shutdown, so they must not refer to the weights.
            for processor in lm_head.find_processors(model):
                processor.kernel = lm_head_kernel
                self_check.listeners.append(processor.handle_disabled_op)
        self_check.disable_ops(gather_all_ranks(self_check.run_cases(cases)))
