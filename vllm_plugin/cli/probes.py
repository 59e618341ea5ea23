"""The checks that `vllm-splice doctor` runs in subprocesses. Each imports vLLM in its body."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_plugin.cli.output import CommandError
from vllm_plugin.compiler.cache.redaction import is_secret_name
from vllm_plugin.compiler.cache.scratch import get_scratch_directory

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel
    from vllm import LLMEngine

_REPORTED_VARIABLES = re.compile(
    "(VLLM_)?ASCEND_.*|TASK_QUEUE_ENABLE|CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS"
    "|PYTORCH_NPU_ALLOC_CONF|HCCL_(BUFFSIZE|DETERMINISTIC|OP_EXPANSION_MODE|INTRA_.*|.*_TIMEOUT)"
    "|VLLM_(PLUGINS|TARGET_DEVICE|DISABLE_COMPILE_CACHE)"
)
SHAPE = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
# Every token selects all experts, so that rounding cannot change the routing.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3": SHAPE | {"architectures": ["Qwen3ForCausalLM"]},
    "qwen3_moe": SHAPE | EXPERTS,
}
BATCH_FLAGS = "--max-model-len=256", "--max-num-batched-tokens=128", "--max-num-seqs=4"
MEMORY_FLAGS = "--kv-cache-memory-bytes=32M", "--gpu-memory-utilization=0.05"
CAPTURE_SIZES = {
    "prefill_cudagraph_capture_token_sizes": [16],
    "decode_cudagraph_capture_request_sizes": [4],
}
# By the check's JSON key: the arguments of `check_path`. A full-step graph cannot return the
# logprobs of all tokens, which is what -1 requests.
PATH_CHECKS = {
    "a prefill without a graph": ("none", [70], 1, 0),
    "replay of piecewise graphs": ("piecewise", [11], 1, 0),
    "replay of a model's graph": ("full", [5, 2, 7], 6, -1),
    "replay of whole steps": ("whole", [5, 2, 7], 6, None),
}
# Rounding to 16 bits changes a logprob by hundredths, and a wrong mask or position by tenths.
LOGPROB_ATOL = 0.15


class PlatformInfo(NamedTuple):
    """The result of `inspect_platform`.

    Attributes:
        facts: The platform, the device, other plugins and relevant environment variables.
        platform_error: Why the plugin is not active, or None if it is.
        flags_error: Why vLLM rejects the user's flags, or None if it accepts them.
        cache_dir: The `cache_dir` of the user's `--compilation-config`.
    """

    facts: dict[str, str]
    platform_error: str | None = None
    flags_error: str | None = None
    cache_dir: str | None = None


def inspect_platform(flags: list[str]) -> PlatformInfo:
    """Return the platform that vLLM selects, and validate the `vllm serve` `flags`."""
    from vllm.platforms import current_platform

    from vllm_plugin.devices import detect
    from vllm_plugin.devices.platform import SplicePlatform

    plugins = [
        f"{name} ({'claims the device' if claims_device else 'claims nothing'})"
        for name, claims_device in detect.probe_other_plugins().items()
    ]
    facts = {"other platform plugins": ", ".join(plugins) or "none"}
    variables = filter(_REPORTED_VARIABLES.fullmatch, os.environ)
    facts |= {name: os.environ[name] for name in variables if not is_secret_name(name)}
    if not issubclass(type(current_platform), SplicePlatform):
        return PlatformInfo(facts, platform_error=detect.get_inactive_reason())
    facts["platform"] = detect.choose_platform().message
    facts |= current_platform.describe_device()

    from vllm_plugin.cli.engine import parse_engine_args

    try:
        args = parse_engine_args(["none", *flags])
    except CommandError as error:
        return PlatformInfo(facts, flags_error=str(error))
    return PlatformInfo(facts, cache_dir=args.compilation_config.cache_dir)


def create_model_config(family: str) -> "PretrainedConfig":
    """Return the config of the small model of `family`, a key of `SHAPES`."""
    from transformers import AutoConfig

    return AutoConfig.for_model(family, **SHAPES[family])


def get_engine_flags(
    flags: list[str], directory: Path, graph_mode: str = "FULL_AND_PIECEWISE"
) -> list[str]:
    """Return the user's `flags`, extended to serve the small model in `directory`."""
    from vllm_plugin.cli.engine import extend_json_option

    flags = [str(directory), *flags, *BATCH_FLAGS, *MEMORY_FLAGS, "--skip-tokenizer-init"]
    # A temporary cache forces compilation, and leaves the user's cache unchanged.
    config = {"cudagraph_mode": graph_mode, "cache_dir": str(directory), **CAPTURE_SIZES}
    return extend_json_option([*flags, "--max-logprobs=-1"], "compilation_config", config)


@contextmanager
def run_small_engine(
    flags: list[str], directory: Path, family: str = "qwen3", graph_mode: str = "FULL_AND_PIECEWISE"
) -> Iterator[tuple["LLMEngine", "PreTrainedModel"]]:
    """Save a random model in `directory`, and yield an engine for it and Transformers' model."""
    from transformers import AutoModelForCausalLM

    from vllm_plugin.cli.engine import parse_engine_args, run_engine
    from vllm_plugin.cli.random_model import create_seeded_model

    reference = create_seeded_model(AutoModelForCausalLM, create_model_config(family))
    reference.save_pretrained(directory)
    with run_engine(parse_engine_args(get_engine_flags(flags, directory, graph_mode))) as engine:
        yield engine, reference


def check_device(flags: list[str]) -> dict[str, str | None]:
    """Run a small random model, and return the error or None of each kernel and execution path."""
    checks: dict[str, str | None] = {}
    with (
        tempfile.TemporaryDirectory(dir=get_scratch_directory()) as directory,
        run_small_engine(flags, Path(directory)) as (engine, reference),
    ):
        for rank_errors in engine.collective_rpc("check_kernels"):
            for name, error in rank_errors.items():
                checks[f"kernel {name}"] = checks.get(f"kernel {name}") or error
        checks |= {name: check_path(engine, reference, *a) for name, a in PATH_CHECKS.items()}
    return checks


def check_device_fully(
    flags: list[str], patterns: list[str], timeout_seconds: float
) -> dict[str, dict[str, Any]]:
    """Return the `results` of a `CheckRunner` with these arguments."""
    from vllm_plugin.cli.full_check import CheckRunner

    runner = CheckRunner(flags, patterns, timeout_seconds)
    runner.run_checks()
    return runner.results


def check_path(
    engine: "LLMEngine",
    reference: "PreTrainedModel",
    path: str,
    prompt_lengths: list[int],
    num_steps: int,
    logprobs: int | None,
) -> str | None:
    """Return an error if greedy outputs differ from `reference`'s, or if no step takes `path`."""
    import torch
    from vllm import SamplingParams

    def count_steps() -> int:
        by_range = engine.collective_rpc("get_serving_counts")[0]["by_range"]
        return sum(paths.get(path, 0) for paths in by_range.values())

    initial_count, errors = count_steps(), []
    params = SamplingParams(temperature=0, max_tokens=num_steps, ignore_eos=True, logprobs=logprobs)
    for index, length in enumerate(prompt_lengths):
        prompt = torch.randint(SHAPE["vocab_size"], (length,)).tolist()
        engine.add_request(f"{path} {index}", {"prompt_token_ids": prompt}, params)
    while engine.has_unfinished_requests():
        for output in (output for output in engine.step() if output.finished):
            (actual,) = output.outputs
            input_ids = torch.tensor([[*output.prompt_token_ids, *actual.token_ids[:-1]]])
            expected = reference(input_ids).logits[0, -num_steps:].detach().log_softmax(-1)
            for step, token in enumerate(actual.token_ids):
                errors.append(expected[step].max() - expected[step, token])
                if actual.logprobs:
                    errors.append(expected[step, token] - actual.logprobs[step][token].logprob)
    if not (error := torch.stack(errors).abs().max()) <= LOGPROB_ATOL:  # Negated so that NaN fails.
        return f"a logprob differs from Transformers' by {error:.2g}, above atol={LOGPROB_ATOL}"
    return None if count_steps() > initial_count else f"no step took {path=}. --verbose shows why."
