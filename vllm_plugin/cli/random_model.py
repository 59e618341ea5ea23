"""Create a Transformers model with seeded random weights."""

import torch
from transformers import AutoModel, PretrainedConfig, PreTrainedModel


@torch.no_grad()
def create_seeded_model(
    cls: type[AutoModel], config: PretrainedConfig, seed: int = 0
) -> PreTrainedModel:
    """Return a model of the auto class `cls`, with random weights that depend only on `seed`.

    The weights are scaled so that every layer affects the output. vLLM's dummy weights are too
    small to expose a wrong kernel.
    """
    torch.manual_seed(seed)
    model = cls.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.normal_(mean=float(name.endswith("weight")), std=0.2)
        # Exact in bfloat16, so that every dtype runs the same model.
        weight.copy_(weight.bfloat16())
    return model.eval()
