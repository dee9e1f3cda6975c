"""Turns a rendered prompt into tokens, so that only the template's own markup becomes special tokens."""

from array import array
from collections.abc import Collection
from functools import lru_cache
from typing import Protocol

from turnchain.prompt import escaping
from turnchain.prompt.escaping import any_of
from turnchain.prompt.reshape import IMAGE
from turnchain.prompt.template import Templates

_LARGE = 16_384


class Vocabulary(Protocol):
    control: dict[str, int]
    user_defined: dict[str, int]
    bos: int | None
    adds_bos: bool

    def tokenize(self, text: str) -> array[int]:
        """llama.cpp's tokens for `text`, with special tokens parsed and none added."""


class Encoder:
    """llama.cpp tokenizes the text between special tokens piece by piece, so each piece is tokenized once."""

    def __init__(self, vocabulary: Vocabulary, templates: Templates) -> None:
        self._vocabulary = vocabulary
        # Other user-defined tokens (runs of spaces, HTML tags) are ordinary text to the model.
        self.special = vocabulary.control | {
            text: token
            for text, token in vocabulary.user_defined.items()
            if len(text) > 2 and text == text.strip() and (templates.mention(text) or "|" in text)
        }
        self.special.pop("", None)
        self._split = any_of(self.special).split
        guarded = self.special.keys() | templates.markers
        self._guarded = any_of(guarded)
        self._openings = {text[0] for text in guarded}
        self._newline = vocabulary.tokenize("\n")
        self._adds_space = vocabulary.tokenize("\na")[len(self._newline) :] != vocabulary.tokenize("a")
        self._small, self._large = lru_cache(4096)(self._between), lru_cache(8)(self._between)

    def escape(self, text: str) -> str:
        return escaping.marked(text, self._openings)

    def encode(self, rendered: str) -> list[array[int]]:
        """The tokens before, between and after the prompt's images."""
        runs = [self._encode(text) for text in rendered.split(IMAGE)]
        bos = self._vocabulary.bos
        if self._vocabulary.adds_bos and bos is not None and bos not in runs[0][:1]:
            runs[0].insert(0, bos)
        return runs

    def _encode(self, text: str) -> array[int]:
        tokens, parts = array("i"), ["", *self._split(text), ""]
        for index in range(1, len(parts), 2):
            before, piece, after = parts[index - 1 : index + 2]
            if piece:
                tokens += (self._small if len(piece) < _LARGE else self._large)(before, piece, after)
            if after:
                tokens.append(self.special[after])
        return tokens

    def _between(self, before: str, piece: str, after: str) -> array[int]:
        """Tokenized with its neighbours, because they decide whether spaces are added or stripped."""
        # Apart, the halves of any markup in outside text are only text.
        first, *rest = escaping.cut_inside(piece, self._guarded)
        if not rest:
            tokens = self._vocabulary.tokenize(before + first + after)
        else:
            tokens = self._vocabulary.tokenize(before + first)
            for part in (*rest[:-1], rest[-1] + after):
                tokens += self._continue(part)
        return tokens[bool(before) : len(tokens) - bool(after)]

    def _continue(self, text: str) -> array[int]:
        """Tokens for text in mid-sentence, without the space that some vocabularies put before a new text."""
        if self._adds_space:
            tokens = self._vocabulary.tokenize("\n" + text)
            if tokens[: len(self._newline)] == self._newline:
                return tokens[len(self._newline) :]
        return self._vocabulary.tokenize(text)

    def encode_reply(self, text: str, markup: Collection[str]) -> list[int]:
        """Tokens for text that a grammar forces, in which only `markup` may become special tokens."""
        tokens: list[int] = []
        for index, part in enumerate(self._split(text)):
            if index % 2 and part in markup:
                tokens.append(self.special[part])
            else:
                for piece in (part[:1], part[1:]) if index % 2 else (part,):
                    tokens += self._continue(piece)
        return tokens
