"""The ways that models spell a value: as JSON, as Python, and as Gemma does."""

import json
import string
from dataclasses import dataclass
from functools import cached_property

from turnchain.prompt.grammar.nodes import DIGITS, Chars, Node, Repeat, Until, Word, either, optional, series, space

_CONTROL = "".join(map(chr, range(32)))
_SHORT_ESCAPES = {'"': '"', "'": "'", "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_JSON_CHARACTER = either(Chars('"\\' + _CONTROL, negated=True), series("\\", Chars('"\\/bfnrt')))
_UNICODE_ESCAPE = series("\\u", Repeat(Chars(string.hexdigits), 4, 4))
_JSON_TEXT = Word(series('"', Repeat(either(_JSON_CHARACTER, _UNICODE_ESCAPE)), '"'))
_BARE_KEY = Word(Repeat(Chars("{}[],:<\"'" + " " + _CONTROL, negated=True), 1))
# Escapes for plain letters make a grammar several times larger, which a very long list of choices cannot afford.
_MOST_FULLY_SPELLED = 200
_LONGEST_INDENT = 40

NUMBER = Word(
    series(
        optional("-"),
        DIGITS,
        Repeat(series(either(Chars(".*/:_-"), series(Chars("eE"), optional(Chars("+-")))), DIGITS)),
    )
)
"""Wider than JSON's, even for an integer: 2.5, 1/3 and 2026-02-14 are then refused whole, not cut to 2, 1 and 2026."""

CLOSING_SPACE = space(_LONGEST_INDENT)
"""Layout is never fixed where a value ends. A model that was refused its line break might write another digit."""
COMMA = series(",", CLOSING_SPACE)


@dataclass(frozen=True)
class Notation:
    """JSON. `fixed_colon` fixes the layout before each key and value, so that the engine can read keys in one step."""

    fixed_colon: str | None = None

    @cached_property
    def opening_space(self) -> Node:
        return "" if self.fixed_colon else CLOSING_SPACE

    @cached_property
    def colon(self) -> Node:
        return self.fixed_colon or series(":", optional(" "))

    @property
    def any_text(self) -> Node:
        return _JSON_TEXT

    @property
    def any_key(self) -> Node:
        return self.any_text

    def constant(self, value: bool | None) -> Node:
        return json.dumps(value)

    def one_of(self, texts: list[str]) -> Node:
        """Any of `texts`, in any spelling."""
        fully = len(texts) <= _MOST_FULLY_SPELLED
        return Word(either(*(self._quoted(text, fully) for text in texts)))

    def key(self, name: str) -> Node:
        return Word(self._quoted(name, fully=False))

    def _quoted(self, text: str, fully: bool) -> Node:
        return _spelled(text, '"', fully, unescaped_too=False)


def _python_text(quote: str) -> Node:
    # A quote before a letter is an apostrophe: templates write 'it's' without an escape.
    inside = either(Chars(quote + "\\", negated=True), series("\\", Chars("\0", negated=True)))
    return series(quote, Repeat(either(inside, series(quote, Chars(string.ascii_letters)))), quote)


class Python(Notation):
    """Python's literals or JSON's. Templates mix the two, and so do their models."""

    _TEXT = Word(either(_python_text('"'), _python_text("'")))

    @property
    def any_text(self) -> Node:
        return self._TEXT

    def constant(self, value: bool | None) -> Node:
        return either(json.dumps(value), repr(value))

    def _quoted(self, text: str, fully: bool) -> Node:
        return either(*(_spelled(text, quote, fully, unescaped_too=True) for quote in "\"'"))


@dataclass(frozen=True)
class Marked(Python):
    """Text stands unescaped between two `quote` markers, and keys stand bare."""

    quote: str = ""

    @cached_property
    def any_text(self) -> Node:
        return series(self.quote, Until(self.quote))

    @property
    def any_key(self) -> Node:
        return either(_BARE_KEY, self.any_text)

    def one_of(self, texts: list[str]) -> Node:
        return series(self.quote, either(*texts), self.quote)

    def key(self, name: str) -> Node:
        return Word(either(name, *(quote + name + quote for quote in (self.quote, '"', "'"))))


def _spelled(text: str, quote: str, fully: bool, *, unescaped_too: bool) -> Node:
    """`text` in quotes, with each character as itself or as an escape. Plain ASCII is escaped only if `fully`."""
    characters = []
    for character in text:
        needs_escape = character in quote + "\\" or (character in _CONTROL and not unescaped_too)
        spellings: list[Node] = [] if needs_escape else [character]
        if character in _SHORT_ESCAPES and (character != "'" or unescaped_too):
            spellings.append("\\" + _SHORT_ESCAPES[character])
        if fully or not (character.isascii() and character.isprintable()):
            units = character.encode("utf-16-be").hex(" ", 2).split()
            spellings.append(series(*(series("\\u", *(Chars(d + d.upper()) for d in unit)) for unit in units)))
        characters.append(either(*spellings))
    return series(quote, *characters, quote)
