"""The frontend's fast path gives the text, logprobs and statistics of vLLM's output processor."""

import asyncio
import dataclasses
import gc
import random
import time
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.metrics.stats import IterationStats
from vllm.v1.outputs import LogprobsLists

from vllm_plugin.patches import output_processor
from vllm_plugin.patches.output_processor import MIN_PACED_STREAMS, adapt_processor

TEXT = (
    "The café sells naïve 東京 maps 🙂 and the end.\n Then <end> more of the same text, \ufffd too."
)


@pytest.fixture(scope="module", params=["ByteLevel", "Metaspace"])
def tokenizer(request):
    """Return a small BPE tokenizer. The byte-level one has tokens within a character."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = getattr(pre_tokenizers, request.param)()
    bpe.decoder = getattr(decoders, request.param)()
    trainer = trainers.BpeTrainer(vocab_size=70, special_tokens=["<end>"], show_progress=False)
    bpe.train_from_iterator([TEXT], trainer)
    bpe.add_tokens(["<añadido>"])
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<end>")


def create_processor(tokenizer, max_pause_seconds):
    """Return the plugin's output processor, or vLLM's if `max_pause_seconds` is None."""
    processor = OutputProcessor(tokenizer, collect_stats=True)
    if max_pause_seconds is not None:
        adapt_processor(processor, max_pause_seconds)
    return processor


def add_request(processor, request_id, prompt, params, queue=None):
    """Add a request with the token IDs `prompt` to `processor`."""
    request = EngineCoreRequest(
        request_id, prompt, None, params, None, 0.0, None, None, None, external_req_id=request_id
    )
    processor.add_request(request, None, queue=queue)


def draw_params(rng):
    """Return random `SamplingParams` for the options that the output processor reads."""
    stop = rng.choice([[], [], ["end."], ["京 m", "same"], ["absent"]])
    return SamplingParams(
        stop=stop,
        detokenize=bool(stop) or rng.random() < 0.9,
        min_tokens=rng.choice([0, 0, 12]),
        include_stop_str_in_output=rng.random() < 0.3,
        skip_special_tokens=rng.random() < 0.7,
        spaces_between_special_tokens=rng.random() < 0.7,
        logprobs=rng.choice([None, None, 0, 2, 3, -1]),
        flat_logprobs=rng.random() < 0.2,
        output_kind=rng.choice([*RequestOutputKind, RequestOutputKind.DELTA]),
        stream_interval=rng.choice([None, None, None, 3]),
    )


def run_traffic(processor, seed, create_queue=lambda kind, request_id: None):
    """Process random outputs, and yield the result and the statistics of each batch."""
    rng, scripts, vocabulary_size = random.Random(seed), {}, len(processor.tokenizer)
    text_ids, logprob_request_ids = processor.tokenizer.encode(TEXT), set()
    for request_id in map(str, range(3 * MIN_PACED_STREAMS)):
        ids = [each if rng.random() < 0.9 else rng.randrange(vocabulary_size) for each in text_ids]
        prompt_length, params = rng.randint(1, 20), draw_params(rng)
        scripts[request_id] = ids[prompt_length : rng.randint(21, len(ids))]
        if params.logprobs is not None:
            logprob_request_ids.add(request_id)
        queue = create_queue(params.output_kind, request_id)
        add_request(processor, request_id, ids[:prompt_length], params, queue)
    for step in range(1, len(text_ids)):
        outputs, rows, starts, num_tokens = [], [], [], rng.choice([1, 1, 1, 3])
        for request_id, script in scripts.items():
            if not script or rng.random() < 0.05:
                continue
            token_ids, script[:num_tokens] = script[:num_tokens], []
            reason = None if script else rng.choice([FinishReason.STOP, FinishReason.LENGTH])
            outputs.append(EngineCoreOutput(request_id, token_ids, finish_reason=reason))
            starts.append(len(rows))
            for token_id in token_ids if request_id in logprob_request_ids else ():
                candidates = [token_id, *rng.sample(range(vocabulary_size), 5)]
                rows.append([token_id, *rng.sample(candidates, 3)])
        rows = np.array(rows, np.int32).reshape(-1, 4)
        values = (-rows / 7 - np.arange(4)).astype(np.float32)
        packed = LogprobsLists(rows, values, rows[:, 0] + 1, starts)
        stats = IterationStats()
        stats.iteration_timestamp = step
        options, split = (float(step), stats, str(step // 9), packed), rng.randint(0, len(outputs))
        result = processor.process_outputs(outputs[:split], *options)
        rest = processor.process_outputs(outputs[split:], *options, split)
        result.request_outputs += rest.request_outputs
        result.reqs_to_abort += rest.reqs_to_abort
        if rng.random() < 0.1:
            processor.abort_requests([rng.choice(list(scripts))], internal=True)
        yield result, stats


def describe_output(output):
    """Return the fields of a `RequestOutput`, with copies of what a later step extends."""
    completions = [dataclasses.asdict(completion) for completion in output.outputs]
    for completion in completions:  # The API's responses depend on the order of the entries.
        completion["logprob_ids"] = list(map(list, completion["logprobs"] or ()))
    return vars(output) | {"outputs": completions}


def test_each_output_and_its_statistics_match_vllm(tokenizer):
    spy = patch.object(
        output_processor,
        "_record_tokens",
        autospec=True,
        side_effect=output_processor._record_tokens,
    )
    num_outputs = num_stop_strings = 0
    with spy as fast_path:
        for seed in range(4):
            runs = (run_traffic(create_processor(tokenizer, each), seed) for each in (0, None))
            for (actual, stats), (expected, expected_stats) in zip(*runs, strict=True):
                assert actual.reqs_to_abort == expected.reqs_to_abort
                assert list(map(describe_output, actual.request_outputs)) == list(
                    map(describe_output, expected.request_outputs)
                )
                sizes = vars(stats).pop(output_processor.CHUNK_SIZES, [])
                latencies = vars(stats).pop("inter_token_latencies_iter")
                expected_latencies = vars(expected_stats).pop("inter_token_latencies_iter")
                assert sum(latencies) == pytest.approx(sum(expected_latencies))
                assert len(latencies) == len(expected_latencies) + sum(sizes) - len(sizes)
                assert vars(stats) == vars(expected_stats)
                num_outputs += len(expected_latencies)
                num_stop_strings += len(expected.reqs_to_abort)
    assert fast_path.call_count > num_outputs / 3
    assert num_stop_strings > 10


def append_logprob_rows(output_kind, queue, step_count):
    """Return the logprobs that a request retains after `step_count` steps."""
    processor = create_processor(None, 0)
    add_request(processor, "0", [3], SamplingParams(logprobs=1, output_kind=output_kind), queue)
    packed = LogprobsLists(np.array([[4, 5]]), np.array([[-2.0, -1.0]]), np.array([2]), [0])
    for _ in range(step_count):
        processor.process_outputs([EngineCoreOutput("0", [4])], packed_logprobs=packed)
    return processor.request_states["0"].logprobs_processor.logprobs


def test_retained_logprobs_are_hidden_from_the_garbage_collector():
    _, *positions = append_logprob_rows(RequestOutputKind.FINAL_ONLY, None, 10)
    assert [list(position) for position in positions] == [[4, 5]] * 9
    assert not any(gc.is_tracked(x) for each in positions for x in (each, *each.values()))


def test_a_stream_retains_only_its_latest_logprobs():
    queue = RequestOutputCollector(RequestOutputKind.DELTA, "0")
    assert len(append_logprob_rows(RequestOutputKind.DELTA, queue, 10)) == 4
    assert len(queue.get_nowait().outputs[0].logprobs) == 10


def test_routed_experts_of_every_output_are_returned():
    processor, experts = create_processor(None, 0), np.arange(12).reshape(3, 1, 2, 2)
    add_request(processor, "0", [3], SamplingParams())
    for step_experts, reason in zip(experts, [None, None, FinishReason.LENGTH], strict=True):
        output = EngineCoreOutput("0", [4], finish_reason=reason, routed_experts=step_experts)
        (result,) = processor.process_outputs([output]).request_outputs
    np.testing.assert_array_equal(result.outputs[0].routed_experts, np.concatenate(experts))


def test_a_subclass_of_the_output_processor_keeps_its_overrides():
    class CustomProcessor(OutputProcessor):
        pass

    processor = CustomProcessor(None, collect_stats=False)
    adapt_processor(processor, 0)
    assert type(processor) is CustomProcessor


async def stream_traffic(processor, seed):
    """Return each request's merged chunks and the chunk count, with 0.2 ms of work for each."""
    chunks, queues, consumers = defaultdict(list), {}, []

    async def consume_outputs(queue):
        while not (stream := chunks[queue.request_id]) or not stream[-1].finished:
            stream.append(await queue.get())
            time.sleep(2e-4)

    def create_queue(kind, request_id):
        queue = queues[request_id] = RequestOutputCollector(kind, request_id)
        consumers.append(asyncio.create_task(consume_outputs(queue)))
        return queue

    for _ in run_traffic(processor, seed, create_queue):
        await asyncio.sleep(0)
    processor.abort_requests(list(processor.request_states), internal=True)
    await asyncio.gather(*consumers)
    merged = {}
    for request_id, (first, *others) in chunks.items():
        for other in others:
            first.add(other, aggregate=queues[request_id].aggregate)
        merged[request_id] = describe_output(first)
    return merged, sum(map(len, chunks.values()))


def test_paced_streams_have_the_same_content_in_fewer_chunks(tokenizer, monkeypatch):
    monkeypatch.setattr(output_processor, "MIN_PACED_STREAMS", 2)
    (expected, num_stock_chunks), (unpaced, num_unpaced_chunks), (paced, num_paced_chunks) = (
        asyncio.run(stream_traffic(create_processor(tokenizer, each), 5)) for each in (None, 0, 1)
    )
    assert paced == unpaced == expected
    assert num_paced_chunks < num_unpaced_chunks == num_stock_chunks


def test_a_pause_ends_without_another_output(tokenizer):
    async def receive_tokens():
        processor, queues = create_processor(tokenizer, 0.01), []
        for request_id in map(str, range(MIN_PACED_STREAMS)):
            queues.append(RequestOutputCollector(RequestOutputKind.DELTA, request_id))
            params = SamplingParams(output_kind=RequestOutputKind.DELTA)
            add_request(processor, request_id, [3], params, queues[-1])
        for token_id in 4, 5, 6:
            outputs = [EngineCoreOutput(queue.request_id, [token_id]) for queue in queues]
            processor.process_outputs(outputs)
        time.sleep(0.01)
        chunks = queues[0].get_nowait(), await asyncio.wait_for(queues[0].get(), 10)
        return [chunk.outputs[0].token_ids for chunk in chunks]

    assert asyncio.run(receive_tokens()) == [[4, 5], [6]]
