"""A small gpt-oss with seeded weights, unquantised and in the published MXFP4 format."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.architectures import GPT_OSS
from tests.support.engines import (
    GREEDY,
    assert_greedy_tokens,
    compute_logprob_errors,
    create_prompts,
    generate_tokens,
    get_report,
)
from tests.support.models import save_random_model
from tests.support.traffic import count_steps

WEIGHTS_FILE = "model.safetensors"
# Every token has every expert, so that 16-bit rounding cannot select others than Transformers does.
ALL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}
# A 4-bit float by its code, whose high bit is the sign.
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP4_VALUES = torch.cat((MAGNITUDES, -MAGNITUDES))


def save_gpt_oss(directory, seed=0, **overrides):
    """Save a gpt-oss with MXFP4 experts and its dequantised copy. Return their directories."""
    quantized, dequantized = directory / "mxfp4", directory / "dequantized"
    save_random_model(dequantized, "gpt_oss", seed, **GPT_OSS | overrides)
    shutil.copytree(dequantized, quantized)
    generator, dense = torch.Generator().manual_seed(seed), load_file(dequantized / WEIGHTS_FILE)
    packed = {name: x.bfloat16() for name, x in dense.items() if not name.endswith("_proj")}
    for name in sorted(dense.keys() - packed.keys()):
        num_experts, num_inputs, num_outputs = dense[name].shape
        shape = num_experts, num_outputs, num_inputs // 32
        codes = torch.randint(16, (*shape, 32), generator=generator)
        # A few of the gate and up values exceed the SwiGLU's limit.
        max_exponent = (1 if name.endswith("gate_up_proj") else -3) - num_inputs.bit_length() // 2
        exponents = max_exponent - torch.randint(3, shape, generator=generator)
        packed[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        packed[f"{name}_scales"] = (exponents + 127).byte()
        values = FP4_VALUES[codes] * 2.0 ** exponents[..., None]
        dense[name] = values.flatten(2).mT.contiguous()
    for target, tensors in (quantized, packed), (dequantized, dense):
        save_file(tensors, target / WEIGHTS_FILE, {"format": "pt"})
    config = json.loads((quantized / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (quantized / "config.json").write_text(json.dumps(config))
    return str(quantized), str(dequantized)


def assert_serves_gpt_oss(llm, reference, tolerance, prompt_length=70):
    """Check a prompt of `prompt_length`, a prefix-cache hit on it, and a padded batch's full steps.

    `reference` is the directory of the dequantised checkpoint.
    """
    (prompt,), batch = create_prompts(prompt_length), create_prompts(5, 1, 9)
    for prompts in [prompt], [[*prompt[:-2], 7], [8, 9]]:
        assert compute_logprob_errors(llm, prompts, 2, reference).max() < tolerance
    with count_steps(llm) as steps:
        completions = generate_tokens(llm, batch, 5, *[GREEDY] * len(batch))
    for prompt, tokens in zip(batch, completions, strict=True):
        assert_greedy_tokens(reference, prompt, tokens, tolerance)
    assert steps["whole"] == 4
    assert get_report(llm)["built_after_ready"] == {}
