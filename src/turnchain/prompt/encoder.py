"""Turns a rendered prompt into tokens, so that only the template's own markup becomes special tokens."""

import re
from array import array
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Protocol

from turnchain.prompt.reshape import IMAGE
from turnchain.prompt.template import ChatTemplate

# Follows each character of outside text that could begin markup. It is a lone surrogate, which no text holds.
_OUTSIDE = "\ud800"
_LARGE = 16_384


class Vocabulary(Protocol):
    control: dict[str, int]
    user_defined: dict[str, int]
    bos: int | None
    adds_bos: bool

    def tokenize(self, text: str) -> "array[int]":
        """llama.cpp's tokens for `text`, with special tokens parsed and none added."""


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)") + ")")


class Encoder:
    """llama.cpp tokenizes the text between special tokens piece by piece, so each piece is tokenized once."""

    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate) -> None:
        self._vocabulary = vocabulary
        # Other user-defined tokens (runs of spaces, HTML tags) are ordinary text to the model.
        self.special = vocabulary.control | {
            text: token
            for text, token in vocabulary.user_defined.items()
            if len(text) > 2
            and text == text.strip()
            and (text in template.markers or text in template.source or "|" in text)
        }
        self.special.pop("", None)
        self._split = any_of(self.special).split
        guarded = self.special.keys() | template.markers
        self._guarded = any_of(guarded)
        self._openings = {text[0] for text in guarded}
        self._newline = vocabulary.tokenize("\n")
        self._adds_space = vocabulary.tokenize("\na")[len(self._newline) :] != vocabulary.tokenize("a")
        self._small, self._large = lru_cache(4096)(self._between), lru_cache(8)(self._between)

    def escape(self, text: str) -> str:
        for character in self._openings:
            if character in text:
                text = text.replace(character, character + _OUTSIDE)
        # Some templates delete the switch "/think" wherever it stands, and a closing tag is not one.
        return text.replace(f"<{_OUTSIDE}/", f"<{_OUTSIDE}/{_OUTSIDE}")

    def encode(self, rendered: str) -> list["array[int]"]:
        """The tokens before, between and after the prompt's images."""
        runs = [self._encode(text) for text in rendered.split(IMAGE)]
        bos = self._vocabulary.bos
        if self._vocabulary.adds_bos and bos is not None and bos not in runs[0][:1]:
            runs[0].insert(0, bos)
        return runs

    def _encode(self, text: str) -> "array[int]":
        tokens, parts = array("i"), ["", *self._split(text), ""]
        for index in range(1, len(parts), 2):
            before, piece, after = parts[index - 1 : index + 2]
            if piece:
                tokens += (self._small if len(piece) < _LARGE else self._large)(before, piece, after)
            if after:
                tokens.append(self.special[after])
        return tokens

    def _between(self, before: str, piece: str, after: str) -> "array[int]":
        """Tokenized with its neighbours, because they decide whether spaces are added or stripped."""
        first, *rest = self._break_markup(piece)
        if not rest:
            tokens = self._vocabulary.tokenize(before + first + after)
        else:
            tokens = self._vocabulary.tokenize(before + first)
            for part in (*rest[:-1], rest[-1] + after):
                tokens += self._continue(part)
        return tokens[bool(before) : len(tokens) - bool(after)]

    def _break_markup(self, piece: str) -> list[str]:
        """Cut after the first character of any markup in outside text. Apart, the halves are only text."""
        if _OUTSIDE not in piece:
            return [piece]
        stretches = piece.split(_OUTSIDE)
        text, edges, offset = "".join(stretches), [0], 0
        for stretch in stretches[:-1]:
            offset += len(stretch)
            if self._guarded.match(text, offset - 1):
                edges.append(offset)
        return [text[start:stop] for start, stop in zip(edges, [*edges[1:], len(text)], strict=True)]

    def _continue(self, text: str) -> "array[int]":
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
