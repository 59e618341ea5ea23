"""Save small models with MLA."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.deepseek_shapes import MLA_SHAPES
from tests.support.models import SHAPE
from vllm_plugin.cli.random_model import create_seeded_model


def save_deepseek(directory, family="deepseek_v3", seed=0, **overrides):
    """Save a seeded model of `family` with nonzero score corrections, and return its path."""
    config = AutoConfig.for_model(family, **SHAPE | MLA_SHAPES[family] | overrides)
    model = create_seeded_model(AutoModelForCausalLM, config, seed)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.randn_like(buffer).mul(0.2).bfloat16())
    model.save_pretrained(directory)
    return str(directory)
