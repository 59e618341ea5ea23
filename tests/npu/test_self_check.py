"""The NPU's self-check covers long contexts and many tokens."""

import pytest
import torch

from tests.npu.serving import compute_workload_error, count_warnings, open_npu_engine
from tests.support.w8a8 import save_w8a8
from vllm_plugin.devices.npu import int8_kernels, kernels, self_check
from vllm_plugin.devices.npu.attention import BLOCK_SIZE, MASK_SIZE, NpuAttention, SeqLengths
from vllm_plugin.devices.npu.graphs import NpuGraphs


def check_attention():
    """Run the attention check on a layer with 4 heads, 2 KV heads and head size 64."""
    self_check.check_attention([NpuAttention(4, 64, 0.125, 2)], torch.float16, torch.device("npu"))


def test_attention_check_detects_a_small_error_in_a_long_context(monkeypatch):
    def forward_decoder(
        layer, query, cache, metadata, output, original=NpuAttention.forward_decoder
    ):
        original(layer, query, cache, metadata, output)
        lengths = metadata.lengths
        for end, length in zip(lengths.query_ends, lengths.kv_lengths, strict=True):
            if length > 4096:
                output[end - 1] *= 1.05

    check_attention()
    monkeypatch.setattr(NpuAttention, "forward_decoder", forward_decoder)
    with pytest.raises(RuntimeError, match=r"head.size.64.*float16"):
        check_attention()


def test_attention_check_detects_a_kv_write_that_drops_tokens(monkeypatch):
    def kv_write(key, value, cache, slot_mapping, original=kernels.kv_write):
        original(key, value, cache, slot_mapping[:512])

    monkeypatch.setattr(kernels, "kv_write", kv_write)
    with pytest.raises(RuntimeError, match=r"head.size.64.*float16"):
        check_attention()


def test_an_eager_engine_checks_the_ops_of_int8_layers(model, tmp_path, monkeypatch, log):
    monkeypatch.setattr(int8_kernels, "quantize", lambda x, *scales: x.to(torch.int8))
    quantized_model, dequantized_model = save_w8a8(
        model("llama", attention_bias=True), tmp_path, static=True
    )
    with open_npu_engine(quantized_model, "eager") as llm:
        assert count_warnings(log, "self-check") == count_warnings(log, " quantize ") == 1
        assert compute_workload_error(llm, dequantized_model) < 0.3


def test_attention_check_detects_an_error_after_the_last_row_of_the_mask(monkeypatch):
    def forward_decoder(
        layer, query, cache, metadata, output, original=NpuAttention.forward_decoder
    ):
        original(layer, query, cache, metadata, output)
        output[MASK_SIZE:] *= 1.05

    monkeypatch.setattr(NpuAttention, "forward_decoder", forward_decoder)
    with pytest.raises(RuntimeError, match=r"head.size.64.*float16"):
        check_attention()


def test_decode_graph_check_detects_an_update_that_ignores_a_long_context(monkeypatch):
    def to_kwargs(lengths, layout, original=SeqLengths.to_kwargs):
        kv_lengths = [min(length, 8191 - BLOCK_SIZE) for length in lengths.kv_lengths]
        return original(lengths, layout) | {"actual_seq_lengths_kv": kv_lengths}

    layers = [NpuAttention(4, 64, 0.125, 2)]
    arguments = layers, torch.float16, torch.device("npu"), NpuGraphs()
    assert self_check.get_decode_graph_error(*arguments) is None
    monkeypatch.setattr(SeqLengths, "to_kwargs", to_kwargs)
    assert "max_abs_error" in self_check.get_decode_graph_error(*arguments)


def test_long_batches_are_checked_if_the_engine_can_run_them():
    assert self_check.select_batches(32768, 8192) == list(self_check.ALL_BATCHES)
    assert self_check.select_batches(32768, 2048)[-1] is self_check.LONG_DECODE_BATCH


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: NpuAttention(2, 64, 0.125, 1, sliding_window=300),
        lambda: NpuAttention(2, 64, 0.125, 1, sinks=torch.tensor([1.0, -1.0], device="npu")),
        lambda: NpuAttention(2, 512, 0.125, 1),
    ],
    ids=["window", "sinks", "BSND"],
)
def test_attention_variants_pass_every_check(create_layer):
    arguments = [create_layer()], torch.bfloat16, torch.device("npu")
    self_check.check_attention(*arguments, has_images=True)
    assert self_check.get_decode_graph_error(*arguments, NpuGraphs()) is None
