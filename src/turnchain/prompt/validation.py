"""Checks a finished value against all of its schema, including what no grammar enforces."""

import datetime
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match

from turnchain.prompt import schemas
from turnchain.prompt.schemas import Schema

Keyword = Callable[[Any, Any, Any, Schema], Iterator[ValidationError]]
_LONGEST_REASON = 300
_PATTERN_SECONDS = 1.0

_FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
# RFC 3339 demands a time zone, but Pydantic's datetime and time have these formats and need none.
_FORMATS.checks("date-time", ValueError)(lambda value: _is_iso(value, datetime.datetime))
_FORMATS.checks("time", ValueError)(lambda value: _is_iso(value, datetime.time))


def _is_iso(value: Any, kind: type[datetime.datetime | datetime.time]) -> bool:
    return not isinstance(value, str) or isinstance(kind.fromisoformat(value), kind)


def problem(value: Any, schema: Schema) -> str | None:
    """What is wrong with `value`, if anything."""
    error = best_match(_validator(json.dumps(schema)).iter_errors(value))
    if error is None:
        return None
    place = ".".join(map(str, error.absolute_path))
    reason = f"{place}: {error.message}" if place else error.message
    half = _LONGEST_REASON // 2
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[:half]} ... {reason[-half:]}"


@lru_cache(128)
def _validator(text: str) -> Any:
    root = _plain(json.loads(text))

    def reference(validator: Any, target: Any, value: Any, _: Schema) -> Iterator[ValidationError]:
        if isinstance(found := schemas.referred(target, root), dict):
            yield from validator.descend(value, found)

    keywords: dict[str, Any] = {**Draft202012Validator.VALIDATORS, "$ref": reference, "pattern": _pattern}
    keywords |= {"type": _type, "enum": _enum}
    # These look references up by themselves, which could open a URL.
    for name in ("$dynamicRef", "unevaluatedItems", "unevaluatedProperties"):
        del keywords[name]
    kind = validators.create(
        meta_schema={},
        validators={name: _if_well_formed(keyword) for name, keyword in keywords.items()},
        type_checker=Draft202012Validator.TYPE_CHECKER,
    )
    return kind(root, format_checker=_FORMATS)


def _plain(schema: Any) -> Any:
    """Without "$schema", at which jsonschema would go back to its stock keywords."""
    if isinstance(schema, dict):
        return {key: _plain(item) for key, item in schema.items() if key != "$schema" or not isinstance(item, str)}
    return [_plain(item) for item in schema] if isinstance(schema, list) else schema


def _if_well_formed(keyword: Keyword) -> Any:
    """A keyword that is itself malformed (`"required": true`, say) is the schema's fault, and fails no value."""

    def check(validator: Any, argument: Any, value: Any, schema: Schema) -> Iterator[ValidationError]:
        with suppress(Exception):
            yield from keyword(validator, argument, value, schema) or ()

    return check


def _type(validator: Any, kind: Any, value: Any, schema: Schema) -> Iterator[ValidationError]:
    if not (value is None and schema.get("nullable") is True):
        yield from Draft202012Validator.VALIDATORS["type"](validator, kind, value, schema)


def _enum(validator: Any, values: Any, value: Any, schema: Schema) -> Iterator[ValidationError]:
    if schemas.choices(schema):
        yield from Draft202012Validator.VALIDATORS["enum"](validator, values, value, schema)


def _pattern(validator: Any, pattern: str, value: Any, _: Schema) -> Iterator[ValidationError]:
    """With `regex`, which knows \\p{L} and can give up on a pattern that would run for ever."""
    try:
        if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
            yield ValidationError(f"{value!r} does not match {pattern!r}")
    except TimeoutError:
        yield ValidationError(f"it takes too long to check against {pattern!r}")
