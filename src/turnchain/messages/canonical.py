"""The one way JSON is written for hashing, and the strict way it is read."""

import hashlib
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from turnchain.errors import LimitError

MAX_NESTING = 64
# The parser goes far deeper than the Python code that later copies or checks a value.
_MAX_JSON_NESTING = 200

dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"duplicate key {key!r}")
            seen.add(key)
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


DECODER = json.JSONDecoder(object_pairs_hook=without_duplicates, parse_constant=_finite, parse_float=_finite)


def loads(text: str, start: int = 0) -> tuple[Any, int]:
    """The value at `start` and where it ends. Duplicate keys and NaN raise ValueError."""
    with suppress(RecursionError):
        value, end = DECODER.raw_decode(text, start)
        if end - start <= 2 * _MAX_JSON_NESTING or not _nests_too_deeply(value):
            return value, end
    raise LimitError(f"The JSON is nested too deeply to be a conversation: more than {_MAX_JSON_NESTING} levels.")


def _nests_too_deeply(value: Any) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(_MAX_JSON_NESTING):
        items = chain.from_iterable(one.values() if type(one) is dict else one for one in level)
        if not (level := [item for item in items if type(item) in (dict, list)]):
            return False
    return True


def parse(text: str) -> Any:
    """The single JSON value that `text` holds."""
    text = text.strip()
    value, end = loads(text)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def normalise(value: Any, depth: int = 0) -> Any:
    """Sort keys and write whole floats as integers, so that equal values have equal text."""
    if depth > MAX_NESTING:
        raise LimitError(f"Tool arguments may nest at most {MAX_NESTING} levels deep.")
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("object keys must be text")
        return {key: normalise(value[key], depth + 1) for key in sorted(value)}
    if isinstance(value, list | tuple):
        return [normalise(item, depth + 1) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def digest(value: Any) -> str:
    """The SHA-256 of bytes, of a text's UTF-8, or of any other value's compact JSON."""
    if not isinstance(value, bytes):
        value = (value if isinstance(value, str) else dumps(value)).encode()
    return hashlib.sha256(value).hexdigest()
