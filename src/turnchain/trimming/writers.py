"""Turns whatever a caller gives as a summary's `writer` into one interface."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from turnchain.errors import LimitError, SettingError
from turnchain.messages.history import History
from turnchain.messages.message import Message
from turnchain.trimming.counters import Count
from turnchain.trimming.window import Window


class Writer(Protocol):
    @property
    def name(self) -> Hashable:
        """Tells one writer's summaries from another's."""

    def budget(self, reply_tokens: int) -> int:
        """The most tokens that a request may have."""

    def fits(self, request: History, budget: int) -> bool: ...

    def write(self, request: Window, max_tokens: int) -> Message:
        """Raises InterruptedError if it gave way to more urgent work."""


def resolve(writer: Any, source: History, count: Count, budget: int) -> Writer:
    """A Model knows its own window. Any other writer is given no more than the conversation's own `budget`."""
    core = getattr(writer, "core", writer)
    if hasattr(core, "summary_writer"):
        own: Writer = core.summary_writer(source)
        return own
    return _Hosted(id(writer), _asking(writer), count, budget)


def _asking(writer: Any) -> Callable[[History], Any]:
    if hasattr(writer, "invoke"):
        # The tag keeps the summary out of the stream of an agent's answer.
        return lambda request: writer.invoke(request.to_langchain(), {"tags": ["nostream"]})
    if hasattr(writer, "chat"):
        return lambda request: writer.chat(request.to_llamaindex()).message
    if callable(writer):
        return lambda request: writer(request)
    raise SettingError("A summary's writer is a Model, either framework's chat model, or a function of the messages.")


class _Hosted:
    def __init__(self, name: Hashable, ask: Callable[[History], Any], count: Count, budget: int) -> None:
        self.name, self._ask, self._count, self._budget = name, ask, count, budget

    def budget(self, reply_tokens: int) -> int:
        return self._budget

    def fits(self, request: History, budget: int) -> bool:
        try:
            return self._count(_as_transcript(request)) <= budget
        except LimitError:
            return False

    def write(self, request: Window, max_tokens: int) -> Message:
        answer = History.of(self._ask(_as_transcript(request.history)))[-1]
        return Message("assistant", answer.content, partial=answer.partial)


def _as_transcript(request: History) -> History:
    """One message, since hosted models refuse calls to tools that the request does not offer."""
    *said, instruction = request
    lines = (f"{message.role}: {message.all_text}" for message in said if message.role != "system")
    return History("\n\n".join([*lines, instruction.content]))
