"""Changes to a loaded model, as RL frameworks make them through worker calls."""

import torch
from torch import nn

from tests.support.traffic import drain_engine

WEIGHT_NAME = "model.layers.0.mlp.down_proj.weight"


def mask_logits(model):
    """Make `compute_logits` mask every token ID from 16 up."""
    compute_logits = model.compute_logits

    def compute_masked_logits(hidden_states):
        logits = compute_logits(hidden_states)
        logits[..., 16:] = float("-inf")
        return logits

    model.compute_logits = compute_masked_logits


def negate_in_place(model, name=WEIGHT_NAME):
    """Negate the parameter `name` and keep its address."""
    model.get_parameter(name).data.neg_()


def negate_into_new_storage(model, name=WEIGHT_NAME):
    """Negate the parameter `name` by assigning a new tensor to its `data`."""
    parameter = model.get_parameter(name)
    parameter.data = -parameter.data


def negate_into_new_parameter(model, name=WEIGHT_NAME):
    """Negate the parameter `name` by replacing the `nn.Parameter`."""
    path, _, attribute = name.rpartition(".")
    parameter = nn.Parameter(-model.get_parameter(name).data, requires_grad=False)
    setattr(model.get_submodule(path), attribute, parameter)


def negate_into_other_strides(model, name=WEIGHT_NAME):
    """Negate the parameter `name` into a new, column-major tensor."""
    parameter = model.get_parameter(name)
    parameter.data = (-parameter.data).t().contiguous().t()


@torch.no_grad()
def move_every_tensor(model):
    """Move each floating-point tensor to new storage, and fill the old storage with NaN."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            old, tensor.data = tensor.data, tensor.data.clone()
            old.fill_(float("nan"))


def generate_with_update(llm, batch, params, update, after_steps=5):
    """Return the tokens of each prompt, with a call of `update` while all are decoding."""
    engine, tokens = llm.llm_engine, {}
    for index, prompt in enumerate(batch):
        engine.add_request(f"request {index}", {"prompt_token_ids": prompt}, params)
    step_count = 0
    while engine.has_unfinished_requests():
        tokens |= {out.request_id: list(out.outputs[0].token_ids) for out in engine.step()}
        step_count += 1
        if step_count == after_steps:
            update()
    assert step_count > after_steps
    drain_engine(llm)
    return [tokens[f"request {index}"] for index in range(len(batch))]
