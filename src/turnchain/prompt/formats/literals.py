"""Reads a value that is written as Python's literals, as JSON's, or with Gemma's quote markers."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from turnchain.messages import canonical
from turnchain.prompt.schemas import type_of

_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "/": "/", "\\": "\\", '"': '"', "'": "'"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.S)


@lru_cache(8)
def _piece_pattern(quote: str) -> re.Pattern[str]:
    marked = rf"{re.escape(quote)}(?P<marked>.*?){re.escape(quote)}" if quote else "(?P<marked>(?!))"
    # A quote before a letter is an apostrophe: templates write 'it's' without an escape.
    quoted = r"""(?P<quote>["'])(?P<quoted>(?:\\.|(?!(?P=quote))[^\\]|(?P=quote)(?=[a-zA-Z]))*+)(?P=quote)"""
    bare = r"""(?P<key>[^{}\[\](),:<"'\s][^{}\[\](),:<]*+)(?=:)|(?P<word>[\w.+-]+)"""
    return re.compile(rf"\s*(?:{marked}|{quoted}|(?P<mark>[{{}}\[\],:])|{bare})", re.S)


def read_literal(text: str, start: int, quote: str = "") -> tuple[Any, int]:
    """The value at `start` and where it ends. ValueError if it is unfinished or malformed."""
    as_json, depth, next_piece = [], 0, _piece_pattern(quote).match
    while found := next_piece(text, start):
        start = found.end()
        if mark := found["mark"]:
            depth += (mark in "{[") - (mark in "}]")
            as_json.append(mark)
        elif found["word"]:
            as_json.append(_WORDS.get(found["word"], found["word"]))
        elif found["quote"]:
            as_json.append(json.dumps(_ESCAPE.sub(_unescaped, found["quoted"])))
        else:
            as_json.append(json.dumps(found["key"] or found["marked"]))
        if depth <= 0:
            break
    return canonical.parse(" ".join(as_json)), start


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPES.get(code, escape[0])


def value_or_text(raw: str, types: set[str]) -> Any:
    """Where text stands bare, only the schema's `types` tell 7 from "7"."""
    with suppress(ValueError):
        value, end = read_literal(raw, 0)
        is_wanted = type_of(value) in types or "string" not in types
        if not raw[end:].strip() and is_wanted and not (isinstance(value, str) and "string" in types):
            return value
    return raw
