"""Markup with slots, such as `<function=@name@>`, as a pattern to read it by and as a grammar."""

import re
import string
from collections.abc import Mapping

from turnchain.prompt.grammar.nodes import DIGITS, NAME, Chars, Node, Repeat, series, space

MARKER = re.compile(r"<[^<>\s@]+>|\[/?[A-Z_]{3,}\]")
SLOT = re.compile(r"@(name|args|id|index|key|value|type)@")
_PIECE = re.compile(rf"{SLOT.pattern}|{MARKER.pattern}|\w+|.", re.S)
_LAYOUT = re.compile(r"([ \t]*\n\s*|(?<=,) )")

_SLOT_PATTERNS = {
    "@name@": r"(?P<name>[\w.-]+)",
    "@key@": r'(?P<key>[^\n<>"]+?)',
    "@id@": r"[\w.:-]+",
    "@index@": r"\d+",
    "@type@": r"\w+",
}
_SLOT_GRAMMARS: dict[str, Node] = {
    "id": Repeat(Chars(string.ascii_letters + string.digits + "_-"), 1, 48),
    "index": DIGITS,
    "type": NAME,
}
GAP = space(4)
"""Between two pieces of markup, models leave other white space than their templates do."""


def pieces(text: str) -> list[str]:
    """Slots, markers, words and single characters: the units in which two renderings are compared."""
    return [found[0] for found in _PIECE.finditer(text)]


def common_start(first: str, second: str) -> str:
    return "".join(_common(pieces(first), pieces(second)))


def common_end(first: str, second: str) -> str:
    return "".join(reversed(_common(pieces(first)[::-1], pieces(second)[::-1])))


def _common(first: list[str], second: list[str]) -> list[str]:
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))]


def pattern(text: str) -> str:
    """A regular expression for `text`, with any white space between its pieces."""
    return r"\s*".join(_SLOT_PATTERNS.get(piece) or re.escape(piece) for piece in pieces(text) if not piece.isspace())


def grammar(text: str, slots: Mapping[str, Node] | None = None) -> Node:
    """`text` with its slots filled. A line break, or a space after a comma, may be any short white space or none."""
    filled = {**_SLOT_GRAMMARS, **(slots or {})}
    parts: list[Node] = []
    for index, part in enumerate(SLOT.split(text)):
        if index % 2:
            parts.append(filled[part])
        else:
            stretches = enumerate(_LAYOUT.split(part))
            parts += [space(len(stretch) + 4) if number % 2 else stretch for number, stretch in stretches]
    return series(*parts)
