"""A small Qwen3.5 with its vision encoder, which is the form of the published checkpoints."""

from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen3_5Tokenizer

from tests.support.gated_delta import HYBRID_SHAPES
from tests.support.models import SHAPE, VOCAB_SIZE, save_seeded_model
from tests.support.vision import QWEN_TOKENS, save_vision_model


def _create_tokenizer():
    """Return a tokenizer of single bytes: Transformers always loads Qwen3.5's as byte-level BPE."""
    special_tokens = list(QWEN_TOKENS.values())
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    tokens += [f"w{index}" for index in range(len(tokens), VOCAB_SIZE - len(special_tokens))]
    vocab = {token: index for index, token in enumerate(tokens + special_tokens)}
    return Qwen3_5Tokenizer(vocab=vocab, merges=[], extra_special_tokens=special_tokens)


def save_image_hybrid(model_directory, **overrides):
    """Save the seeded model with Qwen3-VL's processor, and return its path."""
    save_vision_model(model_directory, "qwen3_vl")
    source = AutoConfig.from_pretrained(model_directory).to_dict()
    # Interleaved M-RoPE, on half of each head.
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    rope |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    shape = SHAPE | HYBRID_SHAPES["qwen3_5_text"] | {"rope_parameters": rope} | overrides
    encoder = {"deepstack_visual_indexes": [], "out_hidden_size": shape["hidden_size"]}
    del source["vision_config"]["model_type"]
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config=shape,
        vision_config=source["vision_config"] | encoder,
        **{name: value for name, value in source.items() if name.endswith("_token_id")},
    )
    save_seeded_model(model_directory, AutoModelForImageTextToText, config)
    _create_tokenizer().save_pretrained(model_directory)
    return str(model_directory)
