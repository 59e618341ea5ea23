"""Save small vision models, and compare their outputs for images with Transformers'."""

import functools

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from vllm import SamplingParams

from tests.support.engines import get_report, stack_logprobs
from tests.support.models import SHAPE, VOCAB_SIZE, save_seeded_model
from tests.support.traffic import count_steps, drain_engine

# By the field of the config that has the token's ID.
QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
GEMMA_TOKENS = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
NEWLINE_TOKENS = ["\n" * count for count in range(1, 5)]
FIRST_SPECIAL_ID = VOCAB_SIZE - len(GEMMA_TOKENS) - len(NEWLINE_TOKENS)
GEMMA_IMAGE_SIZE, GEMMA_IMAGE_TOKENS = 24, 9
# Each layer of Gemma 3 has one of the two masks. The window is longer than an image.
GEMMA_SHAPE = {"sliding_window": 12, "sliding_window_pattern": 2}
# For Gemma 3, which vLLM rejects in float16. In bfloat16, Transformers' own logprobs are off by
# 0.3, and with a causal mask inside an image by more than 2.
BFLOAT16_TOLERANCE = 0.6
OPTIONS = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}


def _create_tokenizer(special_tokens, **options):
    """Return a tokenizer with the words w0, w1 and so on, then `special_tokens`."""
    words = [f"w{index}" for index in range(VOCAB_SIZE - len(special_tokens))] + special_tokens
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special_tokens)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="w1", **options
    )


def _create_qwen(family, shape):
    """Return the config and the processor of a Qwen model."""
    tokenizer = _create_tokenizer(list(QWEN_TOKENS.values()))
    num_pairs, hidden_size = shape["head_dim"] // 2, shape["hidden_size"]
    section = 7 * num_pairs // 24
    rope_parameters = {"rope_type": "default", "rope_theta": 100.0}
    rope_parameters["mrope_section"] = [num_pairs - 2 * section, section, section]
    rope_parameters["mrope_interleaved"] = family == "qwen3_vl"
    # A head size of 24, like the 72 of the real encoders, is not a multiple of 16.
    sizes = {"hidden_size": 48, "intermediate_size": 64, "out_hidden_size": hidden_size}
    prefix, vision_config = {
        "qwen2_vl": ("Qwen2VL", {"embed_dim": 48, "hidden_size": hidden_size}),
        "qwen2_5_vl": ("Qwen2_5_VL", sizes | {"window_size": 16, "fullatt_block_indexes": [1]}),
        "qwen3_vl": ("Qwen3VL", sizes | {"deepstack_visual_indexes": [0]}),
    }[family]
    config = transformers.AutoConfig.for_model(
        family,
        text_config=shape | {"rope_parameters": rope_parameters},
        vision_config=vision_config | {"depth": 2, "num_heads": 2, "patch_size": 4},
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()},
    )
    options = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    video_class = getattr(transformers, f"{prefix.replace('2_5_', '2')}VideoProcessor")
    return config, getattr(transformers, f"{prefix}Processor")(
        transformers.Qwen2VLImageProcessor(**options), tokenizer, video_class(**options)
    )


def _create_gemma(family, shape):
    """Return the config and the processor of Gemma 3."""
    special_tokens = [*NEWLINE_TOKENS, *GEMMA_TOKENS.values()]
    tokenizer = _create_tokenizer(special_tokens, extra_special_tokens=GEMMA_TOKENS)
    vision_config = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 2}
    vision_config |= {"num_hidden_layers": 2, "image_size": GEMMA_IMAGE_SIZE, "patch_size": 4}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=GEMMA_SHAPE | shape | {"query_pre_attn_scalar": shape["head_dim"]},
        vision_config=vision_config | {"vision_use_head": False},
        mm_tokens_per_image=GEMMA_IMAGE_TOKENS,
        **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in GEMMA_TOKENS},
    )
    size = {"height": GEMMA_IMAGE_SIZE, "width": GEMMA_IMAGE_SIZE}
    return config, transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size=size), tokenizer, image_seq_length=GEMMA_IMAGE_TOKENS
    )


def _create_gemma4(family, shape):
    """Return the config and the processor of Gemma 4. An image takes up to 70 tokens."""
    tokens = GEMMA_TOKENS | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
    special_tokens = [*tokens.values(), "<|video|>"]
    tokenizer = _create_tokenizer(special_tokens, extra_special_tokens=tokens, pad_token="w0")
    vision_config = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
    vision_config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24}
    vision_config |= {"position_embedding_size": 128, "default_output_length": 70}
    patches = {"patch_size": 4, "pooling_kernel_size": 2}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=shape | {"use_bidirectional_attention": "vision", "pad_token_id": 0},
        vision_config=vision_config | patches,
        video_token_id=VOCAB_SIZE - 1,
        **{f"{name}_id": getattr(tokenizer, f"{name}_id") for name in [*tokens][:-1]},
    )
    return config, transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70, **patches),
        tokenizer,
        transformers.Gemma4VideoProcessor(**patches),
    )


def save_vision_model(model_directory, family, **overrides):
    """Save a seeded model of `family`, with its tokenizer and processor, and return its path."""
    create = {"gemma3": _create_gemma, "gemma4": _create_gemma4}.get(family, _create_qwen)
    config, processor = create(family, SHAPE | overrides)
    save_seeded_model(model_directory, transformers.AutoModelForImageTextToText, config)
    if family == "gemma3":  # vLLM expects the names of the published checkpoints.
        path, prefix = f"{model_directory}/model.safetensors", "vision_tower."
        weights = load_file(path).items()
        save_file(
            {k.replace(prefix, f"{prefix}vision_model."): v.clone() for k, v in weights}, path
        )
    processor.save_pretrained(model_directory)
    return str(model_directory)


def create_image_prompt(llm, num_leading=2, size=(40, 64), suffix=" w7 w30 w11"):
    """Return a prompt with `num_leading` words, a random image of `size` pixels, and `suffix`.

    An image's tokens have a row and a column, so the three positions of M-RoPE differ.
    """
    generator = np.random.default_rng([num_leading, *size])
    image = Image.fromarray(generator.integers(256, size=(*size, 3), dtype="uint8"))
    words = " ".join(f"w{index}" for index in generator.integers(2, FIRST_SPECIAL_ID, num_leading))
    placeholder = {"gemma3": "<boi>", "gemma4": "<image>"}.get(
        llm.model_config.hf_config.model_type, "<|vision_start|><|image_pad|><|vision_end|>"
    )
    return {"prompt": f"{words} {placeholder}{suffix}", "multi_modal_data": {"image": image}}


@functools.lru_cache(1)
def _load_reference(model_directory):
    """Return the processor, and the model in float32."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        model_directory, dtype=torch.float32, attn_implementation="eager", use_kernels=False
    )
    return transformers.AutoProcessor.from_pretrained(model_directory), model


@torch.no_grad()
def compute_reference_logprobs(model_directory, prompt, tokens):
    """Return Transformers' logprobs for each step that generated one of `tokens` after `prompt`."""
    processor, model = _load_reference(model_directory)
    image = prompt.get("multi_modal_data", {}).get("image")
    inputs = processor(text=prompt["prompt"], images=image, return_tensors="pt")
    new_ids = torch.tensor([tokens[:-1]], dtype=torch.int64)
    suffixes = {"input_ids": new_ids, "attention_mask": new_ids * 0 + 1}
    suffixes |= dict.fromkeys(["mm_token_type_ids", "token_type_ids"], new_ids * 0)
    for name in suffixes.keys() & inputs.keys():
        inputs[name] = torch.cat((inputs[name], suffixes[name]), 1)
    return model(**inputs).logits[0, -len(tokens) :].log_softmax(-1)


def create_greedy_params(new_tokens, **options):
    """Return greedy parameters that need no other sampler feature than `options` do."""
    return SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, **options)


def compute_logprob_errors(llm, prompts, new_tokens):
    """Generate with fallback steps. Return the tokens, and each logprob's error."""
    outputs = llm.generate(prompts, create_greedy_params(new_tokens, logprobs=-1), use_tqdm=False)
    completions = [output.outputs[0] for output in outputs]
    errors = [
        stack_logprobs(each.logprobs)
        - compute_reference_logprobs(llm.model_config.model, prompt, each.token_ids)
        for prompt, each in zip(prompts, completions, strict=True)
    ]
    return [list(each.token_ids) for each in completions], torch.cat(errors).abs()


def compute_image_prompt_errors(llm, new_tokens=4):
    """Generate after an image prompt, and return each logprob's error against Transformers."""
    return compute_logprob_errors(llm, [create_image_prompt(llm)], new_tokens)[1]


def assert_greedy_outputs(llm, prompts, outputs, tolerance):
    """Assert that each token of `outputs` is within `tolerance` of Transformers' best one."""
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = list(output.outputs[0].token_ids)
        logprobs = compute_reference_logprobs(llm.model_config.model, prompt, tokens)
        assert (logprobs.amax(1) - logprobs[range(len(tokens)), tokens]).max() < tolerance


def create_mixed_prompts(llm):
    """Return a prompt whose image crosses a KV block, a text prompt, and another image prompt."""
    num_leading = llm.llm_engine.vllm_config.cache_config.block_size - 5
    first, last = (
        create_image_prompt(llm, num_leading, (24, 40)),
        create_image_prompt(llm, 1, (32, 8)),
    )
    return [first, {"prompt": "w3 w20 w8"}, last]


def assert_serves_images(llm, tolerance, new_tokens=5):
    """Check a batch of image and text prompts, with fallback steps and then with full steps."""
    prompts = create_mixed_prompts(llm)
    llm.reset_prefix_cache()
    expected_tokens, errors = compute_logprob_errors(llm, prompts, new_tokens)
    assert errors.max() < tolerance, errors.amax(1)
    first_builds = get_report(llm)["built_after_ready"]
    drain_engine(llm)
    assert llm.reset_prefix_cache()
    with count_steps(llm) as steps:
        outputs = llm.generate(prompts, create_greedy_params(new_tokens), use_tqdm=False)
    assert [list(output.outputs[0].token_ids) for output in outputs] == expected_tokens, outputs
    assert steps.keys() == {"a prefill", "whole"} and steps["whole"] >= new_tokens - 1, steps
    builds = get_report(llm)["built_after_ready"]
    # On a GPU, vLLM builds some of its own kernels for the first image.
    assert builds == (first_builds if torch.cuda.is_available() else {}), builds


def assert_resumes_images(llm, tolerance, new_tokens=5):
    """Check image requests after a preemption, and after a prefix cache hit inside an image."""
    prompts, engine, outputs = create_mixed_prompts(llm), llm.llm_engine, {}
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), prompt, create_greedy_params(2 * new_tokens))
    while not any(output.outputs[0].token_ids for output in outputs.values()):
        outputs |= {output.request_id: output for output in engine.step()}
    assert not any(output.finished for output in outputs.values())
    assert engine.reset_prefix_cache(reset_running_requests=True)
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    assert_greedy_outputs(llm, prompts, [outputs[key] for key in sorted(outputs)], tolerance)
    outputs = llm.generate(prompts, create_greedy_params(new_tokens), use_tqdm=False)
    assert outputs[0].num_cached_tokens
    assert_greedy_outputs(llm, prompts, outputs, tolerance)
