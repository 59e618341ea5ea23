"""A full step whose replay ends at the logits, so that the host can launch any sampler after it.

The engine computes a grammar's bitmask from the previous token, while that replay runs. Logits
processors that no captured sampler has, such as bad words, need no wait, so a batch with only those
keeps multi-step scheduling.
"""

import copy

from vllm.v1.core.sched.output import GrammarOutput

from vllm_plugin.steps.full_step import Phase, StepContext


def finish_split_step(step: StepContext, grammar_output: GrammarOutput | None) -> None:
    """Mask the logits of the latest replay of `step`, and launch the stages that follow them."""
    runner = step.runner
    step.outputs = copy.copy(step.split_outputs)
    if not step.is_captured:
        del step.split_outputs  # Otherwise each batch size would keep its logits allocated.
    if grammar_output is not None:
        runner.structured_outputs_worker.apply_grammar_bitmask(
            step.outputs.logits,
            runner.input_batch,
            grammar_output.structured_output_request_ids,
            grammar_output.grammar_bitmask,
        )
    for stage in step.stages:
        if stage.phase >= Phase.SAMPLING:
            stage.run(step)
    del step.outputs
