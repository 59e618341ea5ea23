"""A common interface to vLLM's `LLM`, `vllm serve` and Transformers. This module imports vLLM."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest

from vllm_plugin.cli.bench.agreement import NUM_LOGPROBS, Logprobs
from vllm_plugin.cli.bench.device_time import DeviceTimer, KernelTimes
from vllm_plugin.cli.bench.variants import Variant
from vllm_plugin.cli.bench.workload import GREEDY, Measure, Prompts, Workload
from vllm_plugin.cli.engine import extend_json_option, parse_engine_args


class Engine(Protocol):
    """Generates tokens for prompts of token IDs, and ignores the end-of-sequence token."""

    def generate(self, prompts: Prompts, num_tokens: int) -> object:
        """Generate `num_tokens` tokens for each prompt, with the workload's sampling parameters."""

    def complete(self, prompt: list[int], num_tokens: int) -> list[int]:
        """Return the `num_tokens` greedy tokens after `prompt`."""

    def score(self, prompt: list[int]) -> Logprobs:
        """Return the prompt logprobs of each position after the first."""


class TransformersEngine:
    """An `Engine` that calls Transformers' `generate`. It always decodes greedily."""

    def __init__(self, model: str, dtype: str) -> None:
        from transformers import AutoModelForCausalLM, GenerationConfig

        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self.model.generation_config = GenerationConfig()  # Has no end-of-sequence token.

    def generate(self, prompts: Prompts, num_tokens: int) -> torch.Tensor:
        """Return each prompt followed by its new tokens."""
        mask = torch.ones_like(input_ids := torch.tensor(prompts))
        return self.model.generate(input_ids, attention_mask=mask, max_new_tokens=num_tokens)

    def complete(self, prompt: list[int], num_tokens: int) -> list[int]:
        """Return the greedy tokens after `prompt`."""
        return self.generate([prompt], num_tokens)[0, len(prompt) :].tolist()

    @torch.no_grad()
    def score(self, prompt: list[int]) -> Logprobs:
        """Return the prompt logprobs, from one forward pass."""
        logprobs = self.model(torch.tensor([prompt[:-1]])).logits[0].float().log_softmax(-1)
        return [
            {i: row[i].item() for i in (token, *row.topk(NUM_LOGPROBS).indices.tolist())}
            for token, row in zip(prompt[1:], logprobs, strict=True)
        ]


@dataclass
class OfflineEngine:
    """An `Engine` that calls vLLM's `LLM`. `sampling` has the parameters for `generate`."""

    llm: LLM
    sampling: dict[str, Any]
    adapter: LoRARequest | None = None

    def generate(self, prompts: Prompts, num_tokens: int, **options: Any) -> list[Any]:
        """Return vLLM's `RequestOutput`s. `options`, if given, replace `sampling`."""
        params = SamplingParams(max_tokens=num_tokens, **(options or self.sampling))
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self.llm.generate(inputs, params, use_tqdm=False, lora_request=self.adapter)

    def complete(self, prompt: list[int], num_tokens: int) -> list[int]:
        """Return the greedy tokens after `prompt`."""
        return list(self.generate([prompt], num_tokens, **GREEDY)[0].outputs[0].token_ids)

    def score(self, prompt: list[int]) -> Logprobs:
        """Return the prompt logprobs, from a request for one token."""
        (output,) = self.generate([prompt], 1, **GREEDY, prompt_logprobs=NUM_LOGPROBS)
        return [{i: v.logprob for i, v in row.items()} for row in output.prompt_logprobs[1:]]

    def profile(self, prompts: Prompts, num_tokens: int) -> KernelTimes:
        """Return what the first rank's GPU runs during one call of `generate`."""
        self.llm.collective_rpc(DeviceTimer.start_device_timer.__name__)
        self.generate(prompts, num_tokens)
        return self.llm.collective_rpc(DeviceTimer.stop_device_timer.__name__)[0]


@contextmanager
def _run_offline_engine(flags: list[str], sampling: dict[str, Any]) -> Iterator[OfflineEngine]:
    args = parse_engine_args(flags, EngineArgs)
    args.worker_extension_cls = f"{DeviceTimer.__module__}.{DeviceTimer.__name__}"
    args.disable_log_stats = True  # The default of `LLM`.
    llm = LLM.from_engine_args(args)
    try:
        yield OfflineEngine(llm, sampling)
    finally:
        llm.llm_engine.engine_core.shutdown()


def prepare_engine(variant: Variant, workload: Workload) -> AbstractContextManager[Engine]:
    """Return a context that runs `variant`. vLLM starts on entry, so that start-up can be timed."""
    if variant.uses_transformers:
        return nullcontext(TransformersEngine(workload.model, workload.dtype))
    flags, compilation, settings = workload.flags, variant.compilation_config, variant.settings
    if variant.disables_all_rules:
        from vllm_plugin.fusion.rule_registry import load_rules

        settings = settings | {"disabled_rules": [rule.name for rule in load_rules()]}
    # The user's `cache_dir` would turn the cold start into a warm one.
    times_start_up = Measure.START_UP in workload.measure
    if times_start_up and parse_engine_args(flags).compilation_config.cache_dir:
        compilation = compilation | {"cache_dir": os.environ["VLLM_CACHE_ROOT"]}
    flags = extend_json_option(flags, "compilation_config", compilation)
    flags = extend_json_option(flags, "additional_config", settings and {"splice": settings})
    if Measure.AGREEMENT in workload.measure:
        flags += [f"--max-logprobs={NUM_LOGPROBS}", "--logprobs-mode=raw_logprobs"]
    if workload.interface == "llm":
        return _run_offline_engine(flags, workload.sampling)
    # Imported only here, because vLLM's benchmark modules would add to `LLM`'s time and memory.
    from vllm_plugin.cli.bench.serving import run_server_engine

    return run_server_engine(flags, workload.sampling)
