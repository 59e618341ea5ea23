"""Which layers count as an LM head, and which `compute_logits` methods are the head alone."""

from types import SimpleNamespace

import pytest
from torch import nn
from vllm.model_executor.models.gemma4_mm import Gemma4ForConditionalGeneration
from vllm.model_executor.models.qwen3_5 import Qwen3_5ForCausalLM, Qwen3_5ForConditionalGeneration

from vllm_plugin.worker import lm_head


@pytest.mark.parametrize(
    ("wrapper_class", "is_delegated"),
    [(Qwen3_5ForConditionalGeneration, True), (Gemma4ForConditionalGeneration, False)],
    ids=["only delegates", "also suppresses tokens"],
)
def test_a_multimodal_wrapper_is_skipped_only_if_it_adds_nothing(wrapper_class, is_delegated):
    text = SimpleNamespace(compute_logits=Qwen3_5ForCausalLM.compute_logits)
    wrapper = SimpleNamespace(compute_logits=wrapper_class.compute_logits, language_model=text)
    assert lm_head._calls_only_the_head(lm_head.get_logits_model(wrapper)) == is_delegated


def test_other_embeddings_are_candidates_only_without_a_named_head(monkeypatch):
    monkeypatch.setattr(lm_head, "_is_plain_matmul", lambda layer: isinstance(layer, nn.Embedding))
    model, processor = nn.Module(), object.__new__(lm_head.KernelLogitsProcessor)
    nn.Module.__init__(processor)
    model.table = nn.Embedding(5, 2)
    assert lm_head.find_heads(model) == []
    model.logits_processor = processor
    assert lm_head.find_heads(model) == [model.table]
    model.lm_head = nn.Embedding(3, 2)
    assert lm_head.find_heads(model) == [model.lm_head]
