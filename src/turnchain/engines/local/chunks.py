"""Splits a prompt into the chunks in which it is always evaluated.

The kernels round differently for different batch shapes. A warm cache gives a cold one's numbers only if both read the
prompt in the same chunks, so boundaries depend on the tokens alone and the cache is reused only at a boundary.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

RULES_VERSION = 1
KEY_BYTES = 16
# llama.cpp's flash attention on the CPU is fast from 64 rows on. Attention is cheap near the start, so chunks may be
# smaller there, which lets a short system prompt be shared.
_SHORTEST, _SHORTEST_AT_START, _START = 64, 16, 128
# Plain attention has no such threshold.
_VERY_SHORTEST = 4
_USUAL = 256
LONGEST = _USUAL + _SHORTEST
_HEADER = 4


@dataclass(frozen=True, slots=True)
class Picture:
    """An image, as the projector cut it up."""

    sha256: str
    cells: int
    positions: int
    evaluate: Callable[[Any, int, int], None]


@dataclass(frozen=True, slots=True)
class Chunk:
    content: array[int] | Picture
    key: bytes
    """Names this chunk and all before it."""
    cells: int
    """The tokens up to this chunk's end."""
    position: int
    """The position after this chunk. It trails `cells` where an image spans fewer positions than tokens."""


_BEFORE_ALL = Chunk(array("i"), b"", 0, 0)


def split(
    parts: Sequence[array[int] | Picture], control: frozenset[int], ends_line: Callable[[int], bool], *, short: bool
) -> list[Chunk]:
    """With `short`, nearly every message is a chunk, so that even a short reply can be read in a pause."""
    contents: list[array[int] | Picture] = []
    for part in parts:
        contents += (
            [part] if isinstance(part, Picture) else _cut(part, _message_starts(part, control, ends_line), short)
        )
    return continued(_BEFORE_ALL, contents)


def by_token(chunks: Sequence[Chunk]) -> list[Chunk]:
    """For `exact=False`, which reuses the cache at any token and reads as many at once as it likes."""
    contents: list[array[int] | Picture] = []
    for content in (chunk.content for chunk in chunks):
        contents += [content] if isinstance(content, Picture) else (content[at : at + 1] for at in range(len(content)))
    return continued(_BEFORE_ALL, contents)


def continued(last: Chunk, contents: Iterable[array[int] | Picture]) -> list[Chunk]:
    """The chunks of `contents`, when they follow `last`."""
    chunks: list[Chunk] = []
    key, cells, position = last.key, last.cells, last.position
    for content in contents:
        if isinstance(content, Picture):
            data, cells, position = content.sha256.encode(), cells + content.cells, position + content.positions
        else:
            data, cells, position = content.tobytes(), cells + len(content), position + len(content)
        key = hashlib.sha256(key + data).digest()[:KEY_BYTES]
        chunks.append(Chunk(content, key, cells, position))
    return chunks


def _cut(tokens: array[int], message_starts: Iterable[int], short: bool) -> Iterator[array[int]]:
    edges, start = [*message_starts, len(tokens)], 0
    while start < len(tokens):
        stop = edges[min(bisect_left(edges, start + _shortest(start, short)), len(edges) - 1)]
        stop = stop if stop - start <= LONGEST else start + _USUAL
        yield tokens[start:stop]
        start = stop


def _shortest(start: int, short: bool) -> int:
    if short and start:
        return _VERY_SHORTEST
    return _SHORTEST_AT_START if start < _START else _SHORTEST


def _message_starts(tokens: array[int], control: frozenset[int], ends_line: Callable[[int], bool]) -> Iterator[int]:
    """Where each run of markup ends. A prompt ends at such a place, so the next turn reuses all of it."""
    marks = [index for index, token in enumerate(tokens) if token in control]
    for mark, following in zip(marks, [*marks[1:], len(tokens) + _HEADER], strict=False):
        if following - mark > _HEADER:
            header = range(mark + 1, min(mark + 1 + _HEADER, len(tokens)))
            yield next((index for index in header if ends_line(tokens[index])), mark) + 1


def common_length(first: Sequence[bytes], second: Sequence[bytes]) -> int:
    """How many chunks two prompts share. Each key names its whole prefix, so a binary search finds it."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda index: first[index] != second[index])
