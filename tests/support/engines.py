"""Start real vLLM engines, one at a time, on the detected device, and check their outputs."""

import gc
import json
import random
from contextlib import contextmanager
from unittest.mock import patch

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms import current_platform

from tests.support.models import VOCAB_SIZE, compute_reference_logprobs
from vllm_plugin.patches.gc_freeze import keep_imports_frozen
from vllm_plugin.steps.logprobs import MAX_LOGPROBS

DEFAULT_OPTIONS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": 384,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 20,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.05,
}
GREEDY = {"temperature": 0}
# Sampling options that make a batch take fallback steps.
FORCE_FALLBACK = {"logprobs": MAX_LOGPROBS + 1}


def _skip_full_collections():
    """Limit `gc.collect` to young objects: vLLM's full collections take half of a test's time."""
    return patch("gc.collect", lambda generation=1, collect=gc.collect: collect(generation))


@contextmanager
def open_engine(model_directory, **options):
    """Yield an `LLM` for the model in `model_directory`, and shut it down afterwards."""
    llm = None
    if current_platform.is_cuda():  # Match counts must not depend on the GPU's timings.
        additional = options.get("additional_config", {})
        settings = {"kernel_selection": "static"} | additional.get("splice", {})
        options["additional_config"] = additional | {"splice": settings}
    try:
        with keep_imports_frozen(), _skip_full_collections():
            llm = LLM(model_directory, **DEFAULT_OPTIONS | options)
        yield llm
    finally:
        if llm is not None:
            with keep_imports_frozen(), _skip_full_collections():
                llm.llm_engine.engine_core.shutdown()
        with keep_imports_frozen():
            cleanup_dist_env_and_memory()
        torch._dynamo.reset()


def get_report(llm):
    """Return the first rank's compile report."""
    return llm.collective_rpc("compile_report")[0]


def get_common_ranges(llm):
    """Return the first rank's ranges, after asserting that all are warm and all ranks agree."""
    first, *others = (report["ranges"] for report in llm.collective_rpc("compile_report"))
    assert others
    for key in "start", "end", "warmed", "captured_sizes", "matches":
        for other in others:
            assert [entry[key] for entry in other] == [entry[key] for entry in first]
    assert all(entry["warmed"] for entry in first)
    return first


def get_build_counts(report):
    """Return the number of traces and of compiled pieces in `report`."""
    return report["traces"], report["compiles"]


def get_cache_invariants(report):
    """Return the parts of `report` that a cache hit must not change, with relative paths."""
    parts = json.dumps([report["dynamic_inputs"], report["ranges"]])
    return json.loads(parts.replace(report["cache"]["folder"], ""))


def get_disabled_ops(log):
    """Return the sorted names of the ops whose self-check failure is in the `log` fixture."""
    warnings = (record for record in log.records if record.levelname == "WARNING")
    return sorted(record.args[0] for record in warnings if "self-check" in str(record.msg))


def get_worker(llm):
    """Return the worker of an in-process engine."""
    return llm.collective_rpc(lambda worker: worker)[0]


def get_scheduler(llm):
    """Return the scheduler of an in-process engine."""
    return llm.llm_engine.engine_core.engine_core.scheduler


def get_executables(llm):
    """Return the executables of the engine's one traced model, by compile range."""
    (model,) = get_worker(llm).session.traced_models
    return model.executables


def count_direct_calls(llm):
    """Return a list to which each step that runs the pieces without a graph appends an item."""
    calls = []
    for executable in get_executables(llm).values():
        executable.direct = lambda *args, run=executable.direct: calls.append(1) or run(*args)
    return calls


def create_prompts(*lengths, seed=0):
    """Return a deterministic random prompt of each of `lengths`."""
    generator = random.Random(f"{seed} {lengths}")
    return [[generator.randrange(2, VOCAB_SIZE) for _ in range(length)] for length in lengths]


def generate_completions(llm, batch, new_tokens, *options):
    """Return each prompt's completion. `options` is empty, or has a dict for each prompt."""
    defaults = {"max_tokens": new_tokens, "ignore_eos": True}
    params = [SamplingParams(**defaults | each) for each in options or [{}] * len(batch)]
    outputs = llm.generate([{"prompt_token_ids": p} for p in batch], params, use_tqdm=False)
    return [output.outputs[0] for output in outputs]


def generate_tokens(llm, batch, new_tokens, *options):
    """Return the new tokens of each of `generate_completions`."""
    return [list(each.token_ids) for each in generate_completions(llm, batch, new_tokens, *options)]


def assert_greedy_decoding(llm, batch, new_tokens, tolerance=5e-3):
    """Assert that greedy tokens match Transformers'. All logprobs would force fallback steps."""
    completions = generate_tokens(llm, batch, new_tokens, *[GREEDY] * len(batch))
    for prompt, tokens in zip(batch, completions, strict=True):
        assert len(tokens) == new_tokens
        assert_greedy_tokens(llm.model_config.model, prompt, tokens, tolerance)


def assert_greedy_tokens(model_directory, prompt, tokens, tolerance=5e-3):
    """Assert that each of `tokens` is within `tolerance` of Transformers' highest logprob."""
    logprobs = compute_reference_logprobs(model_directory, prompt + tokens[:-1])[-len(tokens) :]
    assert (logprobs.amax(1) - logprobs[range(len(tokens)), tokens]).max() < tolerance


def generate_logprobs(llm, batch, new_tokens=3):
    """Return each prompt's greedy tokens, and all logprobs of each step."""
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=-1)
    outputs = llm.generate([{"prompt_token_ids": p} for p in batch], params, use_tqdm=False)
    completions = (output.outputs[0] for output in outputs)
    return [
        (list(completion.token_ids), stack_logprobs(completion.logprobs))
        for completion in completions
    ]


def stack_logprobs(logprobs):
    """Return vLLM's `logprobs` as a tensor of shape (steps, vocabulary)."""
    return torch.tensor([[step[token].logprob for token in range(len(step))] for step in logprobs])


def compute_logprob_errors(llm, batch, new_tokens=3, reference=None):
    """Generate, and return the absolute error of each logprob against Transformers."""
    model_directory = reference or llm.model_config.model
    results = generate_logprobs(llm, batch, new_tokens)
    differences = [
        logprobs
        - compute_reference_logprobs(model_directory, [*prompt, *tokens[:-1]])[-new_tokens:]
        for prompt, (tokens, logprobs) in zip(batch, results, strict=True)
    ]
    return torch.cat(differences).abs()


def assert_matches_transformers(llm, batch, new_tokens=3):
    """Assert that all logprobs of each step are close to Transformers'."""
    assert compute_logprob_errors(llm, batch, new_tokens).max() < 5e-3


def assert_serves_correctly(llm):
    """Check a long prefill, a short one and padded decode batches, and that nothing compiles."""
    for lengths in ([70], [3], [5, 1, 9], [2] * 7):
        assert_matches_transformers(llm, create_prompts(*lengths))
    assert_greedy_decoding(llm, create_prompts(6, 2, 11), 6)
    report = get_report(llm)
    if report["pipeline"] == "splice":
        assert report["built_after_ready"] == {}


def assert_serves_after_reload(llm, model_directory, tolerance=5e-3):
    """Reload the weights from `model_directory`, and check that the outputs follow them."""
    batch = create_prompts(17, 2)
    before = generate_tokens(llm, batch, 3, *[GREEDY] * 2)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": model_directory})
    llm.reset_prefix_cache()
    after = generate_tokens(llm, batch, 3, *[GREEDY] * 2)
    assert after != before
    for prompt, tokens in zip(batch, after, strict=True):
        assert_greedy_tokens(model_directory, prompt, tokens, tolerance)
    assert get_report(llm)["built_after_ready"] == {}
