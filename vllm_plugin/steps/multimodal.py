"""The inputs of a multimodal model in a full step: token embeddings and M-RoPE positions."""

from torch import Tensor, nn
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.steps.full_step import Phase, Stage, StepContext


def _embed_tokens(step: StepContext) -> None:
    """Pass embeddings to the model, which was traced with them. A decode step has no media.

    As in a text model, these are the last launches before the first layer. On CUDA, dependent
    launches rely on them to have waited for the step's metadata.
    """
    runner = step.runner
    embeddings = runner.model_state.dummy_inputs_embeds(step.num_tokens, step.input_ids)
    step.model_inputs["inputs_embeds"] = embeddings
    if not requires_raw_input_tokens(runner.model):
        step.model_inputs["input_ids"] = None


def _get_mrope_positions(step: StepContext) -> Tensor:
    return step.runner.model_state.rope_state.get_positions(step.num_reqs)


def _pass_mrope_positions(step: StepContext) -> None:
    step.model_inputs["positions"] = _get_mrope_positions(step)


def _advance_mrope_positions(step: StepContext) -> None:
    """Increment every axis. vLLM computes the positions of a batch's first step."""
    _get_mrope_positions(step).add_(step.num_sampled)


def list_multimodal_stages(runner: GPUModelRunner) -> list[Stage]:
    """Return the stages that the model of `runner` needs, which are none for a text model."""
    stages = [Stage(Phase.EMBEDDING, _embed_tokens)] if runner.supports_mm_inputs else []
    if runner.model_config.uses_mrope:
        stages.append(Stage(Phase.INPUTS, _pass_mrope_positions))
        stages.append(Stage(Phase.OUTPUTS, _advance_mrope_positions))
    return stages


def clear_deepstack_embeddings(model: nn.Module) -> None:
    """Zero the image features that Qwen3-VL adds to its first layers, if a step has left any.

    The model's `forward` zeroes them in Python, which a graph's replay skips. vLLM replays a decode
    graph for a prefill chunk of one token, and that token may belong to an image.
    """
    if num_tokens := vars(model).get("deepstack_input_embeds_num_tokens"):
        model._clear_deepstack_input_embeds(num_tokens)  # type: ignore[operator]
