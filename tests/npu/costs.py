"""Count a decode step's launches and host calls. Run it to print the tables in docs/ascend.md."""

import contextlib
import tempfile
from pathlib import Path
from unittest.mock import patch

import tests.conftest  # noqa: F401 (sets vLLM's environment)

# isort: split
from tests.npu.fake_cann import instruments
from tests.npu.serving import MOE_SHAPE, open_npu_engine
from tests.support.engines import create_prompts, generate_tokens, get_worker
from tests.support.models import LAYERS, save_random_model
from tests.support.w8a8 import save_w8a8
from vllm_plugin.fusion.rules import RULES

ATTENTION = "npu::npu_fused_infer_attention_score.out"
# That of every Qwen3, and of every Llama but 3.2 1B.
HEAD_SIZE = 128
# The rows of host calls: a key of `serving.MODES`, and whether full-step graphs are enabled.
GRAPH_KINDS = {
    "None": ("no graphs", False),
    "Piecewise": ("piecewise", False),
    "Forward pass": ("full decode", False),
    "Full step": ("full decode", True),
}


def record_decode_steps(llm, batch, sampling_options, step_count=1):
    """Generate for `batch`, and return the `Activity` of each of the last `step_count` steps.

    A step lasts from the call of `execute_model` until `sample_tokens` returns.
    """
    worker, steps, recording = get_worker(llm), [], contextlib.ExitStack()
    original_execute, original_sample = worker.execute_model, worker.sample_tokens

    def execute_model(scheduler_output):
        if scheduler_output.total_num_scheduled_tokens:
            steps.append(recording.enter_context(instruments.capture_activity()))
        return original_execute(scheduler_output)

    def sample_tokens(grammar_output):
        with recording:
            return original_sample(grammar_output)

    with (
        patch.multiple(worker, execute_model=execute_model, sample_tokens=sample_tokens),
        patch("vllm_plugin.steps.step_budget.MAX_STEPS", 1),
    ):
        generate_tokens(llm, batch, step_count + 4, *[sampling_options] * len(batch))
    return steps[-step_count:]


def measure_decode_step(model_directory, mode, full_step_graphs, is_fused=True):
    """Start an engine, and return the `Activity` of one greedy decode step of 8 requests."""
    disabled_rules = [] if is_fused else [rule.name for rule in RULES]
    config = {"splice": {"disabled_rules": disabled_rules, "whole_steps": full_step_graphs}}
    with open_npu_engine(model_directory, mode, dtype="bfloat16", additional_config=config) as llm:
        (step,) = record_decode_steps(llm, create_prompts(*[9] * 8), {"temperature": 0})
    assert not step.ai_cpu_launches, step.ai_cpu_launches
    return step


def list_layer_launches(step):
    """Return the launches in `step` from one layer's attention to the next layer's."""
    second, third = [index for index, name in enumerate(step.launches) if name == ATTENTION][1:3]
    return step.launches[second:third]


def save_models(directory):
    """Save the table's models under `directory`, and return their paths by row label."""

    def save_model(family, head_dim=HEAD_SIZE, **overrides):
        model_directory = directory / f"{family}_{head_dim}"
        save_random_model(model_directory, family, head_dim=head_dim, **overrides)
        return str(model_directory)

    paths = {"Qwen3": save_model("qwen3"), "Llama": save_model("llama")}
    paths["Llama, head size 64"] = save_model("llama", head_dim=64)
    paths["Qwen3-MoE"] = save_model("qwen3_moe", norm_topk_prob=True, **MOE_SHAPE)
    paths["Gemma 3"] = save_model("gemma3_text")
    paths["GPT-2"] = save_model("gpt2", head_dim=48, num_key_value_heads=4)
    for scheme in "dynamic", "static":
        quantized, _ = save_w8a8(paths["Llama"], directory / scheme, static=scheme == "static")
        paths[f"Llama W8A8, {scheme}"] = quantized
    return paths


def build_cost_tables(directory):
    """Return Markdown tables of each model's launches, and of the host calls with each graph."""
    paths = save_models(directory)
    launch_rows = ["| Model | Launches a layer, unfused | Fused |", "|---|---|---|"]
    for label, path in paths.items():
        steps = (measure_decode_step(path, "no graphs", False, each) for each in (False, True))
        unfused, fused = (len(list_layer_launches(step)) for step in steps)
        launch_rows.append(f"| {label} | {unfused} | {fused} |")
    call_rows = [f"| Graph | Host calls, Qwen3 with {LAYERS} layers |", "|---|---|"]
    for label, settings in GRAPH_KINDS.items():
        step = measure_decode_step(paths["Qwen3"], *settings)
        call_rows.append(f"| {label} | {len(step.host_calls)} |")
    return "\n".join(launch_rows), "\n".join(call_rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(*build_cost_tables(Path(temporary_directory)), sep="\n\n")
