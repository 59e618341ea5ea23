"""Adapters that PEFT writes, and checks of an engine against Transformers with PEFT."""

import functools
import json
import shutil
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.support.engines import create_prompts, get_report
from tests.support.models import compute_reference_logprobs

LINEAR_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# The arguments of PEFT's `LoraConfig`, by the adapter's name.
ADAPTER_CONFIGS = {
    "linear": {"r": 16, "lora_alpha": 16, "target_modules": LINEAR_MODULES},
    "partial": {
        "r": 4,
        "lora_alpha": 4,
        "target_modules": ["k_proj", "up_proj"],
        "use_rslora": True,
    },
    "embeddings": {
        "r": 8,
        "lora_alpha": 8,
        "target_modules": ["embed_tokens", "lm_head", "v_proj"],
    },
}
# Two slots for three adapters, and no copy on the host, so that they are evicted and read again.
LORA_OPTIONS = {"enable_lora": True, "max_loras": 2, "enable_lora_embedding_modules": True}
WEIGHTS_FILE, CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"


def load_base_model(model_directory):
    """Return a model in Transformers, in float32 with eager attention."""
    return AutoModelForCausalLM.from_pretrained(
        model_directory, dtype=torch.float32, attn_implementation="eager", use_kernels=False
    )


@torch.no_grad()
def save_adapter(model_directory, output_directory, config, seed=0):
    """Save a seeded adapter with PEFT. Each term is about a third of its layer's output."""
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # About tied embeddings.
        model = get_peft_model(load_base_model(model_directory), LoraConfig(**config))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                layer = model.get_submodule(name.partition(".lora_")[0])
                base_std = layer.get_base_layer().weight.std().item()
                is_first = "_A" in name
                std = 1 if is_first else base_std / 3 / config["r"] ** 0.5
                parameter.normal_(0, std, generator=generator)
        model.save_pretrained(output_directory, save_embedding_layers=False)


def save_adapters(model_directory, output_directory, configs=ADAPTER_CONFIGS):
    """Save an adapter for each of `configs`, and return their `LoRARequest`s by name."""
    requests = {}
    for lora_id, (name, config) in enumerate(configs.items(), 1):
        path = str(Path(output_directory, name))
        save_adapter(model_directory, path, config, seed=lora_id)
        requests[name] = LoRARequest(name, lora_id, path)
    return requests


@functools.lru_cache(4)
def _load_peft_model(model_directory, adapter_directory):
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(load_base_model(model_directory), adapter_directory)


@torch.no_grad()
def compute_peft_logprobs(model_directory, adapter, tokens):
    """Return the logprobs after each of `tokens`, with the `LoRARequest` `adapter` or with none."""
    if adapter is None:
        return compute_reference_logprobs(model_directory, tokens)
    model = _load_peft_model(model_directory, adapter.lora_path)
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def generate_with_adapters(llm, prompts, adapters, new_tokens, **options):
    """Return the greedy output of each prompt, with the adapter at the same index."""
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, **options)
    batch = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(batch, params, lora_request=list(adapters), use_tqdm=False)


def assert_output_matches_peft(model_directory, adapter, output, tolerance):
    """Assert that each logprob of a `RequestOutput`, and its greedy choices, are PEFT's."""
    completion = output.outputs[0]
    tokens = [*output.prompt_token_ids, *completion.token_ids[:-1]]
    count = len(completion.token_ids)
    expected = compute_peft_logprobs(model_directory, adapter, tokens)[-count:]
    assert (expected.amax(1) - expected[range(count), completion.token_ids]).max() < 2 * tolerance
    for step, logprobs in enumerate(completion.logprobs or ()):
        actual = torch.tensor([entry.logprob for entry in logprobs.values()])
        assert (actual - expected[step, list(logprobs)]).abs().max() < tolerance
    if adapter is not None:  # Otherwise the base model would pass too.
        base = compute_reference_logprobs(model_directory, tokens)[-count:]
        assert (base - expected).abs().max() > 10 * tolerance


def assert_batch_matches_peft(
    llm, adapters, lengths, new_tokens=4, tolerance=5e-3, logprobs=5, reference=None, seed=0
):
    """Generate for prompts of `lengths`, compare with PEFT, and return the number of full steps."""
    before = get_report(llm)["steps"]["whole"]
    prompts = create_prompts(*lengths, seed=seed)
    outputs = generate_with_adapters(llm, prompts, adapters, new_tokens, logprobs=logprobs)
    for adapter, output in zip(adapters, outputs, strict=True):
        assert len(output.outputs[0].token_ids) == new_tokens
        assert_output_matches_peft(reference or llm.model_config.model, adapter, output, tolerance)
    return get_report(llm)["steps"]["whole"] - before


def assert_serves_adapters(llm, adapters, tolerance=5e-3, new_tokens=4):
    """Check mixed batches in full steps and in fallback steps, and that nothing compiles."""
    linear, partial, embeddings = adapters.values()
    check = functools.partial(
        assert_batch_matches_peft, llm, new_tokens=new_tokens, tolerance=tolerance
    )
    assert check([linear], [18]) == new_tokens - 1
    assert check([embeddings, None, linear], [5, 1, 9]) == new_tokens - 1
    assert check([None], [2]) == new_tokens - 1
    assert check([None, partial, embeddings], [2, 3, 1], logprobs=-1) == 0
    assert get_report(llm)["built_after_ready"] == {}


def get_matches_by_variant(llm):
    """Return the match counts of each compile range, without LoRA and with it."""
    variants = [], []
    for entry in get_report(llm)["ranges"]:
        matches = {rule: count for rule, count in entry["matches"].items() if count}
        variants[entry["model"].endswith("with LoRA")].append(matches)
    return variants


def _edit_tensors(edit):
    def edit_file(directory):
        tensors = load_file(directory / WEIGHTS_FILE)
        edit(tensors)
        save_file({name: x.contiguous() for name, x in tensors.items()}, directory / WEIGHTS_FILE)

    return edit_file


def _edit_config(edit):
    def edit_file(directory):
        config = json.loads((directory / CONFIG_FILE).read_text())
        edit(config)
        (directory / CONFIG_FILE).write_text(json.dumps(config))

    return edit_file


def _truncate_file(name):
    return lambda directory: (directory / name).write_bytes((directory / name).read_bytes()[:-40])


def _rename_module(name):
    def rename(tensors):
        for key in _A, _B:
            tensors[key.replace(_MODULE, name)] = tensors.pop(key)

    return _edit_tensors(rename)


_MODULE = "model.layers.1.self_attn.k_proj"
_A, _B = (f"base_model.model.{_MODULE}.lora_{factor}.weight" for factor in "AB")
# A change to the directory of the adapter "linear", and what its error must name.
DAMAGES = {
    "truncated weights": (_truncate_file(WEIGHTS_FILE), WEIGHTS_FILE),
    "truncated config": (_truncate_file(CONFIG_FILE), CONFIG_FILE),
    "missing directory": (shutil.rmtree, "No adapter found"),
    "no tensors": (_edit_tensors(dict.clear), "no lora_A"),
    "missing tensor": (_edit_tensors(lambda t: t.pop(_B)), f"{_MODULE}.lora_B is missing"),
    "narrow tensor": (_edit_tensors(lambda t: t.update({_A: t[_A][:, 1:]})), f"{_MODULE}.lora_A"),
    "tall tensor": (
        _edit_tensors(lambda t: t.update({_B: t[_B].repeat(2, 1)})),
        f"{_MODULE}.lora_B",
    ),
    "nan": (_edit_tensors(lambda t: t[_A][0].fill_(torch.nan)), f"{_MODULE}.lora_A has a value"),
    "unknown module": (_rename_module("model.layers.1.self_attn.z_proj"), "z_proj"),
    "unknown layer": (_rename_module("model.layers.9.self_attn.k_proj"), "layers.9"),
    "rank above the limit": (_edit_config(lambda c: c.update(r=64)), "max_lora_rank"),
    "rank of other tensors": (_edit_config(lambda c: c.update(r=8)), "r=8"),
    "missing field": (_edit_config(lambda c: c.pop("lora_alpha")), "lora_alpha"),
    "mistyped field": (_edit_config(lambda c: c.update(lora_alpha="16")), "lora_alpha"),
    "infinite scale": (_edit_config(lambda c: c.update(lora_alpha=1e300)), "lora_alpha"),
    "dora": (_edit_config(lambda c: c.update(use_dora=True)), "DoRA"),
}


def save_damaged_adapter(adapter, output_directory, damage):
    """Copy the `LoRARequest` `adapter` with one of `DAMAGES`, and return what its error names."""
    shutil.copytree(adapter.lora_path, output_directory)
    apply_damage, expected_text = DAMAGES[damage]
    apply_damage(Path(output_directory))
    return expected_text
