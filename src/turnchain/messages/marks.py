"""A message's marks as JSON, and back. Files and stores hold each input of a reply once, under its hash."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from turnchain.errors import MessageError
from turnchain.messages import canonical
from turnchain.messages.chain import Link
from turnchain.messages.message import InvalidCall
from turnchain.messages.receipt import Receipt

KEY = "turnchain"
"""Where a framework's message holds them."""
FIRST_TYPES = {"pinned": bool, "partial": bool, "receipt": dict}
_TYPES = FIRST_TYPES | {"invalid_calls": list, "thinking": str, "attachments": list, "inputs": list}
_hash_of = lru_cache(256)(canonical.digest)


def read(marks: Any, texts: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The fields of a Message. With `texts`, the marks name their inputs by hash."""
    if not isinstance(marks, dict) or any(type(value) is not _TYPES.get(key) for key, value in marks.items()):
        raise MessageError(f"Its marks may only be {', '.join(_TYPES)}.")
    fields = dict(marks)
    try:
        if "receipt" in marks:
            fields["receipt"] = Receipt.of(marks["receipt"])
        if "invalid_calls" in marks:
            fields["invalid_calls"] = tuple(InvalidCall(**call) for call in marks["invalid_calls"])
        if "attachments" in marks:
            fields["attachments"] = tuple(text for text in marks["attachments"] if dict(canonical.parse(text)))
        if "inputs" in marks:
            fields["inputs"] = tuple((name, text if texts is None else texts[text]) for name, text in marks["inputs"])
            "".join(name + text for name, text in fields["inputs"]).encode()
    except KeyError as error:
        raise MessageError(f"The input {error} of its reply is missing.") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise MessageError(f"Its marks are malformed: {error}") from None
    return fields


def to_keep(link: Link, texts: dict[str, str]) -> dict[str, Any]:
    """The marks of the message at `link`, with its inputs named by hash and their texts added to `texts`."""
    message = link.message
    marks = message.marks()
    if marks.pop("inputs", None):
        has_opening = any(name == "opening" for name, _ in message.inputs)
        is_held_already = has_opening and message.receipt and _names(message.receipt, link.parent)
        inputs = [(name, text) for name, text in message.inputs if not (is_held_already and name == "opening")]
        texts.update((_hash_of(text), text) for _, text in inputs)
        marks |= {"inputs": [[name, _hash_of(text)] for name, text in inputs]} if inputs else {}
    return marks


def _names(receipt: Receipt, before: Link) -> bool:
    """Whether the request behind `receipt` was exactly the conversation up to `before`."""
    if receipt.request_length != before.length:
        return False
    return receipt.messages_sha256 == before.prefix(receipt.message_count or 0).sha256()


def first_changed(texts: Mapping[str, Any]) -> str | None:
    """The first hash whose text does not match it."""
    return next(
        (sha for sha, text in texts.items() if not isinstance(text, str) or canonical.digest(text) != sha), None
    )
