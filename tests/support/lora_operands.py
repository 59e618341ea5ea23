"""Random operands of the LoRA ops, for the kernel tests of every device."""

import random
from typing import NamedTuple

import torch
from hypothesis import strategies as st


class LoraLayer(NamedTuple):
    """The sizes of a linear layer and of its adapters."""

    input_size: int
    slice_sizes: tuple[int, ...]
    num_slots: int = 3
    rank: int = 16


class LoraOperands(NamedTuple):
    """A batch for a `LoraLayer`. `x` and `output` have a row stride above their width."""

    x: torch.Tensor
    output: torch.Tensor
    shrunk: torch.Tensor
    slots: torch.Tensor
    lora_a: torch.Tensor
    lora_b: torch.Tensor


lora_layers = st.builds(
    LoraLayer,
    input_size=st.sampled_from([50, 96, 576]),
    slice_sizes=st.sampled_from([(13,), (70, 70), (130, 9, 9), (8, 8, 24, 24)]),
    num_slots=st.integers(1, 3),
    rank=st.sampled_from([16, 32, 48]),
)


def create_lora_operands(layer, num_tokens, dtype, device="cpu", seed=0):
    """Return operands whose products are of the order of 1. Each token has any slot, or none."""
    torch.manual_seed(seed)
    input_size, slice_sizes, num_slots, rank = layer
    output_size, num_rows = sum(slice_sizes), len(slice_sizes) * rank

    def create_random(*shape, scale=1.0):
        return (torch.randn(shape) * scale).to(device, dtype)

    # The entries after the batch's tokens must have no effect.
    slots = random.Random(seed).choices(range(-1, num_slots), k=num_tokens + 70)
    return LoraOperands(
        create_random(num_tokens, input_size + 16)[:, :input_size],
        create_random(num_tokens, output_size + 16)[:, :output_size],
        create_random(num_tokens, num_rows),
        torch.tensor(slots, dtype=torch.int32, device=device),
        create_random(num_slots, num_rows, input_size, scale=input_size**-0.5),
        create_random(output_size, num_slots, rank, scale=rank**-0.5),
    )
