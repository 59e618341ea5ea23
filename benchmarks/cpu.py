"""Benchmark quantised weights and speculation on the CPU, beside the plugin's own bfloat16."""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks import models
from benchmarks.targets import CPU_TARGETS, format_verdict

SHAPES = "Llama-3.2-1B", "TinyLlama-1.1B"
SPECULATION_MODEL = "allenai/OLMo-2-0425-1B-Instruct"
NGRAM = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 2}
COPY_PROMPT = """Repeat the following text exactly, and write nothing else.

The harbour town kept its records in a stone building beside the customs house. Every spring the \
clerks copied the names of the ships, their captains and their cargo into a new ledger, and every \
autumn the council compared the totals with the taxes that had been paid. Nobody remembered who \
had started the custom."""
NUM_REPEATS = 3

_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_W8A8_GROUP = {
    "targets": ["Linear"],
    "weights": _INT8 | {"strategy": "channel"},
    "input_activations": _INT8 | {"strategy": "token", "dynamic": True},
}
_W4A16 = models.QUANTIZATION_CONFIGS["W4A16"]
_W8A8 = _W4A16 | {"format": "int-quantized", "config_groups": {"group_0": _W8A8_GROUP}}
FORMATS = {"bfloat16": None, "W8A8": _W8A8, "W4A16": _W4A16}


def _create_random(num_rows: int, num_columns: int, dtype: torch.dtype) -> torch.Tensor:
    """Return a matrix that repeats 16 random rows. Its values do not affect the speed."""
    rows = torch.empty(16, num_columns, dtype=dtype)
    rows = rows.normal_(std=0.02) if dtype.is_floating_point else rows.random_()
    return rows.repeat(num_rows // 16, 1)


def _create_projection(format_name: str, inputs: int, outputs: int) -> dict[str, torch.Tensor]:
    if format_name == "bfloat16":
        return {"weight": _create_random(outputs, inputs, torch.bfloat16)}
    if format_name == "W8A8":
        weight = _create_random(outputs, inputs, torch.int8) - 64
        return {"weight": weight, "weight_scale": torch.full((outputs, 1), 5e-4)}
    return {
        "weight_packed": _create_random(outputs, inputs // 8, torch.int32),
        "weight_scale": torch.full((outputs, inputs // 128), 4e-3, dtype=torch.bfloat16),
        "weight_shape": torch.tensor([outputs, inputs]),
    }


def save_checkpoint(name: str, format_name: str, directory: Path) -> None:
    """Write random weights of the Llama `name` in a format of `FORMATS`, with a 16-bit LM head."""
    models.save_model_files(name, directory)
    config = json.loads((directory / "config.json").read_text())
    if FORMATS[format_name]:
        config["quantization_config"] = FORMATS[format_name]
    (directory / "config.json").write_text(json.dumps(config))
    hidden, norms, tensors = config["hidden_size"], ["model.norm"], {}
    for module in ["model.embed_tokens"] + ([] if config["tie_word_embeddings"] else ["lm_head"]):
        tensors[f"{module}.weight"] = _create_random(config["vocab_size"], hidden, torch.bfloat16)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        for module, sizes in models.get_projection_sizes(models.MODELS[name].shape).items():
            projection = _create_projection(format_name, *sizes)
            tensors |= {f"{layer}.{module}.{key}": value for key, value in projection.items()}
    tensors |= {f"{norm}.weight": torch.ones(hidden, dtype=torch.bfloat16) for norm in norms}
    save_file(tensors, directory / "model.safetensors")


def measure_decode_rate(model: str, num_tokens: int, options: dict[str, Any]) -> float:
    """Return the median tokens a second of one greedy request, without its first token."""
    from vllm import LLM, SamplingParams

    llm = LLM(model, dtype="bfloat16", max_model_len=512, max_num_seqs=1, **options)

    def time_request(max_tokens: int) -> float:
        parameters = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        start_time = time.perf_counter()
        if model == SPECULATION_MODEL:
            llm.chat([{"role": "user", "content": COPY_PROMPT}], parameters, use_tqdm=False)
        else:
            llm.generate({"prompt_token_ids": [2]}, parameters, use_tqdm=False)
        return time.perf_counter() - start_time

    time_request(2)  # Fills the prefix cache.
    durations = [time_request(num_tokens + 1) - time_request(1) for _ in range(NUM_REPEATS)]
    return num_tokens / statistics.median(durations)


def _measure_in_subprocess(model: str, num_tokens: int, options: dict[str, Any]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(measure_decode_rate, model, num_tokens, options).result()


def _print_rates(model: str, rates: dict[str, float]) -> None:
    print(model, "tokens/s:", ", ".join(f"{name} {rate:.2f}" for name, rate in rates.items()))
    for name in filter(CPU_TARGETS.__contains__, rates):
        print(format_verdict(f"  {name}", rates[name] / rates["bfloat16"], CPU_TARGETS[name]))


def main() -> None:
    """Time one engine after another, and print each speedup beside its target."""
    parser, names = argparse.ArgumentParser(description=__doc__), [*SHAPES, SPECULATION_MODEL]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    for model in parser.parse_args().models:
        rates = {}
        if model == SPECULATION_MODEL:
            for name, options in {"bfloat16": {}, "n-gram": {"speculative_config": NGRAM}}.items():
                rates[name] = _measure_in_subprocess(model, 59, options)
        else:
            for name in FORMATS:
                with tempfile.TemporaryDirectory() as directory:
                    save_checkpoint(model, name, Path(directory))
                    rates[name] = _measure_in_subprocess(directory, 24, {})
        _print_rates(model, rates)


if __name__ == "__main__":
    main()
