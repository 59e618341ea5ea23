"""Decode each token ID once, for the text of completions.

Why: vLLM calls the tokenizer for every token, which at a large batch takes a large part of a small
model's step, and it constructs each request's detokenizer by class name.
Delete when: vLLM caches the text of tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tokenizers import Tokenizer, decoders
from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer

from vllm_plugin.patches.instance_overrides import replace_class

# What a tokenizer returns for the bytes of an incomplete UTF-8 character.
REPLACEMENT_CHARACTER = "\ufffd"


class TextCache(dict[int, str]):
    """The results of `decode` by token ID. A lookup through `dict` is faster than a cached call."""

    def __init__(self, decode: Callable[[int], str]) -> None:
        self._decode = decode

    def __missing__(self, token_id: int) -> str:
        text = self[token_id] = self._decode(token_id)
        return text


def _decode_complete_text(tokenizer: Tokenizer, token_id: int) -> str:
    """Return the text of `token_id`, or "" if it is special, invalid or part of a character."""
    text = tokenizer.decode([token_id], skip_special_tokens=True) if token_id >= 0 else ""
    return "" if REPLACEMENT_CHARACTER in text else text


class ByteLevelDetokenizer(FastIncrementalDetokenizer):
    """Appends cached text. Between characters, a byte-level token's text has no context.

    Attributes:
        texts: `_decode_complete_text` by token ID.
        is_between_characters: Whether `stream` has returned the text of all its tokens.
    """

    texts: TextCache
    output_text: str
    is_between_characters = False

    def append_cached_text(self, token_ids: list[int]) -> bool:
        """Do what `update` does and return True, or change nothing and return False.

        It declines a token without a cached text, and text that may complete a stop string.
        """
        text = ""
        for token_id in token_ids:
            if not (token_text := self.texts[token_id]):
                return False
            text += token_text
        if not self.is_between_characters:
            return False
        output_text = self.output_text + text
        for stop in self.stop:
            if stop in output_text[-len(text) - len(stop) :]:
                return False
        self.output_text = output_text
        self.token_ids += token_ids
        return True

    def _protected_step(self, next_token_id: int) -> str | None:
        text = super()._protected_step(next_token_id)
        self.is_between_characters = text is not None
        return text


class TokenTexts:
    """The cached texts of one tokenizer, which all requests share."""

    def __init__(self) -> None:
        self._complete_texts: TextCache | None = None

    def adapt_detokenizer(self, detokenizer: Any) -> None:
        """Make a new request's `detokenizer` a `ByteLevelDetokenizer`, if that is equivalent."""
        if (
            type(detokenizer) is FastIncrementalDetokenizer
            and detokenizer.spaces_between_special_tokens
            and isinstance(getattr(detokenizer.tokenizer, "decoder", None), decoders.ByteLevel)
        ):
            if self._complete_texts is None:
                decode = partial(_decode_complete_text, detokenizer.tokenizer)
                self._complete_texts = TextCache(decode)
            replace_class(detokenizer, ByteLevelDetokenizer)
            detokenizer.texts = self._complete_texts
