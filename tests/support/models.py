"""Small models with seeded weights, scaled so that every layer affects the output."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_plugin.cli.random_model import create_seeded_model

LAYERS = 4
VOCAB_SIZE = 384
SHAPE = {
    "num_hidden_layers": LAYERS,
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


def save_random_model(model_directory, family, seed=0, **overrides):
    """Save a seeded causal LM of `family`, with `SHAPE` and `overrides` as its config."""
    config = AutoConfig.for_model(family, **SHAPE | overrides)
    save_seeded_model(model_directory, AutoModelForCausalLM, config, seed)


def save_seeded_model(model_directory, model_class, config, seed=0):
    """Save a model of Transformers' `model_class` with seeded weights."""
    create_seeded_model(model_class, config, seed).save_pretrained(model_directory)


@functools.lru_cache(2)
def _load_reference_model(model_directory):
    """Load a model in Transformers, in float32 with eager attention."""
    return AutoModelForCausalLM.from_pretrained(
        model_directory, dtype=torch.float32, attn_implementation="eager", use_kernels=False
    )


@torch.no_grad()
def compute_reference_logprobs(model_directory, tokens):
    """Return Transformers' float32 logprobs of the token after each of `tokens`."""
    return _load_reference_model(model_directory)(torch.tensor([tokens])).logits[0].log_softmax(-1)
