"""The three ways that models write a call's arguments. Each can read them, and give a grammar for them."""

import json
import re
from typing import Any, Protocol

from turnchain.messages import canonical
from turnchain.prompt.lark import Rules, literal, resolve


class Syntax(Protocol):
    def read(self, text: str, start: int, schema: dict[str, Any]) -> tuple[Any, int]:
        """The arguments at `start` and where they end. ValueError if they are unfinished or malformed."""

    def rule(self, rules: Rules, schema: dict[str, Any]) -> str:
        """A grammar expression for arguments that match `schema`."""


_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def _scalar(word: str) -> Any:
    return _PYTHON_WORDS[word] if word in _PYTHON_WORDS else canonical.parse(word)


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    """The JSON types that `schema` allows; none when it does not say."""
    schema = resolve(schema, root)
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
        return {"string" if isinstance(choice, str) else "other" for choice in choices}
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return {kind for option in options for kind in _types(option, root)}
    kind = schema.get("type", [])
    return {kind} if isinstance(kind, str) else set(kind)


class Json:
    def read(self, text: str, start: int, schema: dict[str, Any]) -> tuple[Any, int]:
        return canonical.loads(text, start)

    def rule(self, rules: Rules, schema: dict[str, Any]) -> str:
        return rules.json(schema)


class Tagged:
    """`<parameter=key>` blocks. Text stands bare, so only the schema tells 7 from "7"."""

    _PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S)

    def read(self, text: str, start: int, schema: dict[str, Any]) -> tuple[Any, int]:
        arguments = {}
        while found := self._PARAMETER.match(text, start):
            key, raw = found.groups()
            types = _types(schema.get("properties", {}).get(key, {}), schema)
            try:
                value = raw if types == {"string"} else _scalar(raw)
            except ValueError:
                value = raw
            is_text = isinstance(value, str) or (types == {"string", "null"} and value is not None)
            arguments[key], start = raw if is_text else value, found.end()
        return arguments, start

    def rule(self, rules: Rules, schema: dict[str, Any]) -> str:
        parts, close = [], "\n</parameter>\n"
        for key, value in schema.get("properties", {}).items():
            if "string" not in _types(value, schema):
                body = f"{rules.json(value, schema)} {literal(close)}"
            elif choices := resolve(value, schema).get("enum"):
                body = f"({' | '.join(literal(str(choice)) for choice in choices)}) {literal(close)}"
            else:
                body = rules.until(close)
            opening = literal(f"<parameter={key}>\n")
            parts.append(f"({opening} {body})" + ("" if key in schema.get("required", ()) else "?"))
        return " ".join(parts) or '""'


class Gemma:
    """Like JSON, but keys stand bare and text stands unescaped between quote tokens."""

    QUOTE = '<|"|>'
    _PIECE = re.compile(r'\s*(?:<\|"\|>(.*?)<\|"\|>|([{}\[\],:])|([^{}\[\],:<]+)(?=(:)?))', re.S)

    def read(self, text: str, start: int, schema: dict[str, Any]) -> tuple[Any, int]:
        pieces, depth = [], 0
        while found := self._PIECE.match(text, start):
            quoted, mark, word, is_key = found.groups()
            start = found.end()
            if mark:
                depth += (mark in "{[") - (mark in "}]")
            pieces.append(mark or json.dumps(quoted if word is None else word if is_key else _scalar(word.strip())))
            if not depth:
                break
        return canonical.parse("".join(pieces)), start

    def rule(self, rules: Rules, schema: dict[str, Any]) -> str:
        return self._value(rules, schema, schema)

    def _value(self, rules: Rules, schema: Any, root: dict[str, Any]) -> str:
        schema = resolve(schema, root)
        return rules.named(("gemma", id(root), json.dumps(schema)), lambda: self._body(rules, schema, root))

    def _body(self, rules: Rules, schema: dict[str, Any], root: dict[str, Any]) -> str:
        if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
            written = (self.QUOTE + c + self.QUOTE if isinstance(c, str) else json.dumps(c) for c in choices)
            return " | ".join(map(literal, written))
        kind = schema.get("type") or ["string", "number", "boolean", "null", "array", "object"]
        options = schema.get("anyOf") or schema.get("oneOf")
        if options or isinstance(kind, list):
            options = options or [{**schema, "type": one} for one in kind]
            return " | ".join(self._value(rules, option, root) for option in options)
        if kind == "string":
            return f"{literal(self.QUOTE)} {rules.until(self.QUOTE)}"
        if kind == "array":
            item = self._value(rules, schema.get("items", {}), root)
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind != "object":
            return rules.json(schema, root)
        if "properties" not in schema:
            pair = rf'/[\w.-]+/ ":" {self._value(rules, schema.get("additionalProperties", {}), root)}'
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        # Built from the last key back: `rest` may follow an earlier key, and `first` has no key before it.
        first = rest = '""'
        for key in sorted(schema["properties"], key=str.lower, reverse=True):
            pair = f"{literal(key + ':')} {self._value(rules, schema['properties'][key], root)}"
            optional = key not in schema.get("required", ())
            first = rules.add(f"{pair} {rest}" + f" | {first}" * optional)
            rest = rules.add(f'("," {pair}){"?" * optional} {rest}')
        return f'"{{" {first} "}}"'
