"""The description of a benchmark run, which the command sends to each variant's subprocess."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from vllm_plugin.cli.bench import metrics
from vllm_plugin.cli.output import CommandError

type Prompts = list[list[int]]

NON_CUDA_DEFAULTS: dict[str, object] = {"baselines": ["plain"], "batches": [1, 16]}
NON_CUDA_DEFAULTS |= {"prompt_tokens": 32, "new_tokens": 64}
# Low token IDs are regular tokens in any vocabulary.
MAX_VOCAB_SIZE = 1000
GREEDY = {"temperature": 0, "ignore_eos": True}
PROFILED_STEPS, DECODE_CONTEXT = 64, 256


class Measure(StrEnum):
    """The choices of `--measure`."""

    START_UP = "start-up"
    SPEED = "speed"
    AGREEMENT = "agreement"
    ARRIVALS = "arrivals"
    SWEEP = "sweep"
    HOST_TIME = "host-time"


@dataclass(frozen=True)
class Workload:
    """The model, the device and the options of one benchmark run.

    The fields from `measure` on are the command's options, with their defaults on CUDA. All fields
    but `flags` are public, as `job` in the JSON output.

    Attributes:
        flags: The user's `vllm serve` flags, including the model.
        device: vLLM's device type, such as "cuda".
        device_name: The device's product name.
        vocab_size: The exclusive upper bound of the token IDs in random prompts.
        baselines: The keys of `VARIANTS` that `--peers` names.
    """

    flags: Sequence[str]
    model: str
    dtype: str
    max_model_len: int
    device: str
    device_name: str = ""
    quantization: str | None = None
    vocab_size: int = MAX_VOCAB_SIZE
    measure: Sequence[Measure] = (Measure.START_UP, Measure.SPEED, Measure.AGREEMENT)
    baselines: Sequence[str] = ("stock", "stock-full", "stock-breakable")
    interface: Literal["llm", "serve"] = "llm"
    batches: Sequence[int] = (1, 8, 32, 128)
    prompt_tokens: int = 128
    new_tokens: int = 256
    prefills: Sequence[int] = (32, 512, 2048)
    repeats: int = 3
    top_p: float | None = None
    rate: float = 20
    requests: int = 500

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling parameters of timed requests."""
        return GREEDY if self.top_p is None else GREEDY | {"temperature": 0.8, "top_p": self.top_p}

    @property
    def profiles_decode_steps(self) -> bool:
        """Whether the speed measure includes a vLLM engine's device times."""
        is_long_enough = self.max_model_len >= DECODE_CONTEXT + PROFILED_STEPS
        return self.device == "cuda" and self.interface == "llm" and is_long_enough

    def lacks_device_times(self, results: metrics.Metrics) -> bool:
        """Return whether a vLLM engine's `results` have none of the expected device times."""
        has_speed = Measure.SPEED in self.measure and self.profiles_decode_steps
        is_expected = has_speed or Measure.SWEEP in self.measure
        return is_expected and not any(metric.bind() in metrics.DEVICE_TIMES for metric in results)

    def sample_prompts(self, batch_size: int, length: int) -> Prompts:
        """Return random prompts. Each call returns new ones, so the prefix cache never hits."""
        return [random.choices(range(self.vocab_size), k=length) for _ in range(batch_size)]


def create_workload(flags: list[str], options: dict[str, Any], rules: list[str]) -> Workload:
    """Return the workload for the model in `flags`. This imports vLLM, so it needs a subprocess.

    It builds vLLM's whole config, so that invalid settings fail before anything is timed.

    Args:
        options: The `Workload` fields that the user set.
        rules: The rules of `--without`, whose names are validated.
    """
    from vllm.platforms import current_platform

    from vllm_plugin.cli.engine import extend_json_option, parse_engine_args, require_plugin

    require_plugin()
    settings = {"splice": {"disabled_rules": rules}} if rules else {}
    args = parse_engine_args(extend_json_option(flags, "additional_config", settings))
    model, device = args.create_engine_config().model_config, current_platform.device_type
    if model.runner_type != "generate":
        raise CommandError(f"{model.model} has runner_type={model.runner_type}, not generate.")
    options = {**({} if device == "cuda" else NON_CUDA_DEFAULTS), **options}
    prefills = [n for n in options.pop("prefills", Workload.prefills) if n < model.max_model_len]
    return Workload(
        flags=flags,
        model=model.model,
        dtype=str(model.dtype).removeprefix("torch."),
        max_model_len=model.max_model_len,
        device=device,
        device_name=current_platform.get_device_name(),
        quantization=model.quantization,
        vocab_size=min(model.get_vocab_size(), MAX_VOCAB_SIZE),
        prefills=prefills,
        **options,
    )
