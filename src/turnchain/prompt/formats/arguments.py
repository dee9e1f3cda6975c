"""The ways that models write a call's arguments. Each can read them, and give a grammar for them."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from turnchain.messages import canonical
from turnchain.prompt import schemas
from turnchain.prompt.formats import markup
from turnchain.prompt.formats.literals import read_literal, value_or_text
from turnchain.prompt.grammar.nodes import NAME, Chars, Node, Repeat, Until, either, optional, series
from turnchain.prompt.grammar.notation import CLOSING_SPACE, COMMA, Marked, Notation, Python
from turnchain.prompt.grammar.values import Values, pairs
from turnchain.prompt.schemas import Schema

_CDATA_OPENS, _CDATA_CLOSES = "<![CDATA[", "]]>"


class Arguments(Protocol):
    @property
    def markup(self) -> str:
        """Any markers that stand among the arguments."""

    def read(self, text: str, start: int, parameters: Schema, closing: str) -> tuple[Any, int]:
        """The arguments at `start` and where they end. ValueError if they are unfinished or malformed.

        `closing` is a regular expression for what comes after them.
        """

    def grammar(self, parameters: Schema) -> Node: ...


@dataclass(frozen=True)
class JsonObject:
    """`{"city": "Oslo"}`"""

    separators: tuple[str, str] | None = (", ", ": ")
    markup = ""

    def read(self, text: str, start: int, parameters: Schema, closing: str) -> tuple[Any, int]:
        value, end = canonical.loads(text, start)
        # Models that have learned from OpenAI's requests write the object inside a string.
        return canonical.parse(value) if isinstance(value, str) else value, end

    def grammar(self, parameters: Schema) -> Node:
        notation = Notation(self.separators[1] if self.separators else None)
        return series(Values(parameters, notation).object(schemas.argument_keys(parameters)), markup.GAP)

    def write(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False, separators=self.separators)


@dataclass(frozen=True)
class MarkedObject:
    """`{city:<|"|>Oslo<|"|>}`, where the quote marker is `markup`."""

    markup: str

    def read(self, text: str, start: int, parameters: Schema, closing: str) -> tuple[Any, int]:
        return read_literal(text, start, self.markup)

    def grammar(self, parameters: Schema) -> Node:
        return Values(parameters, Marked(quote=self.markup)).object(schemas.argument_keys(parameters))


class Keywords:
    """`city="Oslo", days=3`"""

    markup = ""
    _KEY = re.compile(r"\s*,?\s*([^\s=,()][^=,()]*?)\s*=")

    def read(self, text: str, start: int, parameters: Schema, closing: str) -> tuple[Any, int]:
        found = []
        while key := self._KEY.match(text, start):
            value, start = read_literal(text, key.end())
            found.append((key[1], value))
        return canonical.without_duplicates(found), start

    def grammar(self, parameters: Schema) -> Node:
        values = Values(parameters, Python())

        def pair(key: str | None, schema: Any) -> Node:
            return series(NAME if key is None else key, "=", values.value(schema))

        return series(CLOSING_SPACE, pairs(schemas.argument_keys(parameters), pair, COMMA), CLOSING_SPACE)

    def write(self, arguments: dict[str, Any]) -> str:
        return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())


@dataclass(frozen=True)
class Tags:
    """`<parameter=city>Oslo</parameter>`. Text stands bare; any other value is JSON or a Python literal."""

    before_text: str
    """What opens a value that is text, with the slot @key@."""
    before_other: str
    """The same for any other value. Where the two differ, the markup itself tells 7 from "7"."""
    after: str
    cdata: bool = False
    """Whether text may be wrapped as in XML."""

    @property
    def markup(self) -> str:
        return f"{self.before_text} {self.after}"

    @cached_property
    def _opening(self) -> re.Pattern[str]:
        as_text, as_other = (markup.pattern(before) for before in (self.before_text, self.before_other))
        either_way = rf"(?P<is_text>{as_text})|{as_other.replace('?P<key>', '?P<other_key>')}"
        return re.compile(rf"\s*(?:{either_way})" + r"\n?" * self.before_text.endswith("\n"))

    def read(self, text: str, start: int, parameters: Schema, closing: str) -> tuple[Any, int]:
        # A closing tag that nothing of the call follows is part of the value.
        following = rf"(?=\s*(?:{markup.pattern(self.before_text.partition('@key@')[0])}|{closing}|$))"
        ending = r"\n?" * self.after.startswith("\n") + markup.pattern(self.after) + following
        wrapped = rf"{re.escape(_CDATA_OPENS)}(?P<wrapped>.*?){re.escape(_CDATA_CLOSES)}" if self.cdata else None
        value_pattern = re.compile(rf"(?:{wrapped or '(?P<wrapped>(?!))'}|(?P<raw>.*?)){ending}", re.S)
        keys, found = schemas.argument_keys(parameters), []
        while opening := self._opening.match(text, start):
            if not (value := value_pattern.match(text, opening.end())):
                raise ValueError("a value is not closed")
            key, start = opening["key"] or opening["other_key"], value.end()
            if value["raw"] is None:
                found.append((key, value["wrapped"]))
            elif self.before_text != self.before_other:
                found.append((key, value["raw"] if opening["is_text"] else value_or_text(value["raw"], set())))
            else:
                schema = keys.schema_for(key)
                found.append((key, value_or_text(value["raw"], schemas.allowed_types(schema, parameters))))
        return canonical.without_duplicates(found), start

    def grammar(self, parameters: Schema) -> Node:
        values, closes = Values(parameters, Python()), self.after.strip()

        def pair(key: str | None, schema: Any) -> Node:
            slots = {"key": Repeat(Chars('<>"\n', negated=True), 1) if key is None else key}
            before_text, before_other = (
                markup.grammar(t.rstrip(), slots) for t in (self.before_text, self.before_other)
            )
            texts, others = _texts_and_others(schema, parameters)
            options = []
            if texts is None:
                options.append(series(before_text, self._any_text))
            elif texts:
                options.append(series(before_text, self._one_of(texts), closes))
            # Bare text can spell any other value as well.
            if others and (texts is not None or self.before_text != self.before_other):
                options.append(series(before_other, markup.GAP, values.value({"anyOf": others}), markup.GAP, closes))
            return series(either(*options), markup.GAP)

        return series(markup.GAP, pairs(schemas.argument_keys(parameters), pair, ""))

    @cached_property
    def _any_text(self) -> Node:
        return Until(self.after.strip())

    def _one_of(self, texts: list[str]) -> Node:
        choice = either(*texts)
        if self.cdata:
            choice = either(choice, series(_CDATA_OPENS, choice, _CDATA_CLOSES))
        lead, trail = "\n" * self.before_text.endswith("\n"), "\n" * self.after.startswith("\n")
        return series(optional(lead), choice, optional(trail))


def _texts_and_others(schema: Any, root: Schema) -> tuple[list[str] | None, list[Schema]]:
    """The texts that `schema` allows (None for any text), and schemas for its other values."""
    texts: list[str] | None = []
    others: list[Schema] = []
    for one in schemas.alternatives(schema, root):
        choices, types = schemas.choices(one), schemas.declared_types(one)
        if not choices and "string" in types:
            texts = None
        elif texts is not None:
            texts += [choice for choice in choices if isinstance(choice, str)]
        if other_choices := [choice for choice in choices if not isinstance(choice, str)]:
            others.append({"enum": other_choices})
        elif not choices and (other_types := [kind for kind in types if kind != "string"]):
            others.append(
                {key: value for key, value in one.items() if key not in ("$ref", "allOf")} | {"type": other_types}
            )
    return texts, others
