"""Each architecture matches Transformers, and the expected fusion rules match in every layer."""

import pytest
import torch

from tests.support.model_table import ARCHITECTURES, DOCS_PATH, measure_architecture

QUICK_NAMES = "Qwen2", "Mistral", "Gemma 3", "GPT-2", "Granite MoE", "BERT embeddings", "Qwen3-VL"


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(each, id=each.name, marks=() if each.name in QUICK_NAMES else pytest.mark.slow)
        for each in ARCHITECTURES
    ],
)
def test_outputs_match_transformers_and_every_layer_is_fused(architecture, tmp_path):
    row = measure_architecture(architecture, tmp_path)
    assert row.error < (1e-4 if architecture.task == "embeddings" else 5e-3)
    assert set(architecture.rules) <= row.rules_in_every_layer
    if not torch.cuda.is_available():  # docs/models.md has the CPU's counts.
        assert row.cells in DOCS_PATH.read_text(), "Run python -m tests.support.model_table"
