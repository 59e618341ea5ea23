"""Measure each architecture.

`python -m tests.support.model_table [NAME ...]` updates those rows of docs/models.md, or all.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import tests.conftest  # noqa: F401 (sets vLLM's environment)
from tests.support import REPOSITORY_ROOT

import torch  # isort: skip
from transformers import AutoConfig, AutoModel
from vllm.config import PoolerConfig

from tests.support import vision
from tests.support.architectures import PRETRAINED_ARCHITECTURES, RANDOM_ARCHITECTURES
from tests.support.engines import (
    assert_greedy_decoding,
    compute_logprob_errors,
    create_prompts,
    get_report,
    open_engine,
)
from tests.support.models import SHAPE, save_random_model, save_seeded_model
from tests.support.traffic import save_tokenizer

ARCHITECTURES = RANDOM_ARCHITECTURES + PRETRAINED_ARCHITECTURES
DOCS_PATH = REPOSITORY_ROOT / "docs" / "models.md"
TABLE_HEADER = (
    "| Model | Rules matched at one token | Unfused | One token | Prefill | Error |\n"
    "|---|---|---|---|---|---|\n"
)
# A long prefill, a short one, and a batch whose decode steps are padded.
BATCHES = [70], [3], [5, 1, 9]


class Row(NamedTuple):
    """The measurements of one architecture.

    Attributes:
        cells: The Markdown row without the error, which varies with the processor.
        error: The largest absolute difference from Transformers.
        rules_in_every_layer: The rules with at least as many matches at one token as layers.
    """

    cells: str
    error: float
    rules_in_every_layer: set[str]

    def __str__(self):
        return f"{self.cells} {self.error:.0e} |\n"


def save_architecture(architecture, directory):
    """Save the model with seeded weights unless it is pretrained, and return its name or path."""
    if architecture in PRETRAINED_ARCHITECTURES:
        return architecture.family
    shape = dict(architecture.shape)
    if architecture.task == "embeddings":
        save_seeded_model(
            directory, AutoModel, AutoConfig.for_model(architecture.family, **SHAPE | shape)
        )
        save_tokenizer(directory)
    else:
        save_model = vision.save_vision_model if architecture.task == "image" else save_random_model
        save_model(directory, architecture.family, **shape)
    return str(directory)


@torch.no_grad()
def compute_embedding_errors(llm, batch):
    """Return the errors of each token's normalised embedding, which no pooling can hide."""
    reference = AutoModel.from_pretrained(
        llm.model_config.model, dtype=torch.float32, use_kernels=False
    )
    inputs = [{"prompt_token_ids": prompt} for prompt in batch]
    outputs = llm.encode(inputs, pooling_task="token_embed", use_tqdm=False)
    expected = torch.cat([reference(torch.tensor([p])).last_hidden_state[0] for p in batch])
    actual = torch.cat([output.outputs.data for output in outputs])
    return (actual - torch.nn.functional.normalize(expected, dim=-1)).abs()


def get_embedding_options():
    """Return the engine options for per-token embeddings."""
    options = {"runner": "pooling", "pooler_config": PoolerConfig(task="token_embed")}
    return options | {"skip_tokenizer_init": False}


def measure_architecture(architecture, directory):
    """Serve `architecture` from `directory`, compare it with Transformers, and return its row."""
    task, options = architecture.task, {"kv_cache_memory_bytes": 128 << 20}
    if task == "embeddings":
        options |= get_embedding_options() | {"max_model_len": 256}
    elif task == "image":
        options |= vision.OPTIONS
    with open_engine(save_architecture(architecture, directory), **options) as llm:
        if task == "image":
            error = vision.compute_image_prompt_errors(llm).max()
        else:
            compute_errors = compute_logprob_errors if task == "text" else compute_embedding_errors
            error = max(compute_errors(llm, create_prompts(*lengths)).max() for lengths in BATCHES)
        if task == "text":
            assert_greedy_decoding(llm, create_prompts(6, 2, 11), 6)
        report = get_report(llm)
        layer_count = llm.model_config.hf_text_config.num_hidden_layers
    assert report["built_after_ready"] == {}
    small, large = report["ranges"][0], report["ranges"][-1]
    rules = ", ".join(f"{n} `{rule}`" for rule, n in small["matches"].items() if n)
    unfused = str(len(small["layer"]["before"]))
    cells = [architecture.name, rules, unfused, format_launches(small), format_launches(large)]
    in_every_layer = {rule for rule, count in small["matches"].items() if count >= layer_count}
    return Row(f"| {' | '.join(cells)} |", error.item(), in_every_layer)


def format_launches(entry):
    """Return the launches per layer of a range's report, with † if Inductor fuses some."""
    is_compiled = any("# Inductor compiles" in Path(path).read_text() for path in entry["code"])
    return f"{len(entry['layer']['after'])}{'†' * is_compiled}"


def write_row(name, row):
    """Replace or insert the row of the architecture `name` in docs/models.md."""
    before, _, after = DOCS_PATH.read_text().partition(TABLE_HEADER)
    table, _, after = after.partition("\n\n")
    rows = {line.split(" | ")[0][2:]: f"{line}\n" for line in table.splitlines()} | {name: str(row)}
    table = "".join(rows.get(each.name, "") for each in ARCHITECTURES)
    DOCS_PATH.write_text(f"{before}{TABLE_HEADER}{table}\n{after}")


if __name__ == "__main__":
    by_name = {each.name: each for each in ARCHITECTURES}
    for architecture in [by_name[name] for name in sys.argv[1:]] or ARCHITECTURES:
        with tempfile.TemporaryDirectory() as scratch:
            write_row(architecture.name, measure_architecture(architecture, Path(scratch)))
