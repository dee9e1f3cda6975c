"""The one way in which a turn is added to a kept conversation: all that is new since it was loaded, or nothing."""

import os
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from filelock import FileLock

from turnchain.errors import ConflictError, MessageError
from turnchain.messages import frames
from turnchain.messages.history import Head, History
from turnchain.messages.message import Message


def committed(name: str, kept: History, history: History, requests: Sequence[History] = ()) -> History:
    """`kept`, the conversation as it now stands, followed by what `history` has gained since it was loaded.

    `requests` are the whole histories of any replies that were made from other messages than those before them.
    """
    if not (head := history.head(name)):
        raise MessageError(f"This history was not loaded as {name!r}, so it cannot tell which of its messages are new.")
    end = head.start + len(kept)
    if kept.sha256 != head.sha256:
        # An earlier step may have committed a part of this same history.
        is_own = head.length < len(kept) and end < len(history) and history[head.start : end] == kept
        if not (is_own and history[end - 1].receipt == kept[-1].receipt):
            raise ConflictError(
                f"{name!r} has changed since it was loaded, by another turn, a rewind or a delete. Ask again.",
                history,
            )
    return extended(name, kept, history, end, requests)


def with_head_found(name: str, kept: History, history: History, turn_length: int) -> History:
    """For a history that lost its head, as in a prompt template. `kept` must end where its last turn starts."""
    question = len(history) - turn_length
    examples = sum(1 for _ in takewhile(lambda message: message.pinned, reversed(history[:question])))
    if not kept and not any(message.receipt and not message.pinned for message in history[:question]):
        return History.at(history.tip, (Head(name, question, 0, kept.sha256),))
    for end in (question, len(history) - 1, question - examples) if kept else ():
        if not end or history[end - 1].receipt != kept[-1].receipt:
            continue
        if end >= len(kept) and history[end - len(kept) : end] == kept:
            return History.at(history.tip, (Head(name, end - len(kept), len(kept), kept.sha256),))
        # Only the last few messages were shown, but no two replies have one receipt.
        if kept[-1].receipt:
            return kept + history[end:]
    raise ConflictError(
        f"{name!r} does not end where this reply's question starts. If it has changed, ask again. To store more than "
        "one turn, give the loaded History itself to Assemble.",
        history,
    )


def extended(name: str, kept: History, history: History, start: int, requests: Sequence[History] = ()) -> History:
    """`kept` followed by the messages of `history` from `start` on, each reply with what its replay will need."""
    new = history.tip.since(start)
    examples = _examples_in(new)
    for index, message in enumerate(new[examples:], start + examples):
        if receipt := message.receipt:
            own = (request[:-1] for request in requests if request[-1].receipt == receipt)
            request = next(own, history[:index] if receipt.request_length == index else None)
            message = message if request is None else frames.framed(message, request, name, kept)
        kept += message
    return kept.as_loaded(name)


def _examples_in(new: list[Message]) -> int:
    """A chain may pin its examples between the history and the question. A pinned question is not one of them."""
    pinned = sum(1 for _ in takewhile(lambda message: message.pinned and not message.receipt, new))
    if not any(message.receipt for message in new[pinned:]):
        return 0
    return pinned if new[pinned].role == "user" else max(pinned - 1, 0)


class ConversationFile:
    """A saved file that several processes may add turns to."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).resolve()
        self.name = str(self._path)

    def load(self) -> History:
        return (History.load(self._path) if self._path.exists() else History()).as_loaded(self.name)

    def commit(self, history: History, *, after_others: bool = False) -> History:
        """With `after_others`, what is new goes after any turns that landed meanwhile, in place of a ConflictError."""
        with FileLock(self._path.with_name(f".{self._path.name}.lock")):
            kept, head = self.load(), history.head(self.name)
            if after_others and head:
                # Two chats that both began the file would each bring its system prompt.
                start = head.start + head.length + bool(kept and not head.length and history.system is not None)
                result = extended(self.name, kept, history, start)
            else:
                result = committed(self.name, kept, history)
            result.save(self._path)
        return result
