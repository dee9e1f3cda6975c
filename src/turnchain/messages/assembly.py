"""Builds one history from many inputs."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import asdict, is_dataclass, replace
from typing import Any

from turnchain.errors import ConversationWarning, ImageError, MessageError
from turnchain.messages.convert import message_fields
from turnchain.messages.history import History, one_system, read
from turnchain.messages.kinds import Messages
from turnchain.messages.message import Message


def assemble(*inputs: object) -> History:
    """Put inputs in argument order: text and other objects become user turns, lists are spliced, None is skipped."""
    history = History()
    for number, value in enumerate(inputs, 1):
        try:
            one_system(history.tip, (added := _read_input(value)).tip)
        except (MessageError, ImageError) as error:
            raise type(error)(f"Input {number} of {len(inputs)} ({type(value).__name__}): {error}") from error
        if len(added) == 1:
            warn_if_asked_twice(history, added[0])
        history = history.joined(added)
    return history


def pin(value: Messages) -> History:
    """Mark messages that trimming must keep, such as few-shot examples."""
    return History([replace(message, pinned=True) for message in assemble(value)])


def warn_if_asked_twice(history: History, question: Message) -> None:
    if question.role == "user" and history and history[-1] == question:
        warnings.warn(
            "The question is already the history's last turn, so the model will see it twice.",
            ConversationWarning,
            stacklevel=3,
        )


def _read_input(value: Any) -> History:
    if isinstance(value, list | tuple | Iterator) and message_fields(value) is None:
        # A tuple stays one, so that a pair with a mistyped role is noticed.
        return read((tuple if isinstance(value, tuple) else list)(map(_as_message, value)))
    return read(_as_message(value))


def _as_message(value: Any) -> Any:
    if value is None or isinstance(value, str | Message | History | list | tuple):
        return value
    if hasattr(value, "to_history") or hasattr(value, "to_messages") or message_fields(value) is not None:
        return value
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise MessageError(f"It is neither a message nor JSON data: {error}.") from error


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"a {type(value).__name__} has no JSON form")
