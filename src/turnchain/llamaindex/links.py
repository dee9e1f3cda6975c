"""What ties an LLM call to the turn of a memory. It rides on the messages, and only within this process."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

from llama_index.core.base.llms.types import ChatMessage
from pydantic import PrivateAttr

from turnchain.messages.export import to_llamaindex
from turnchain.messages.history import History
from turnchain.messages.marked import MarkedMessage
from turnchain.messages.message import Message
from turnchain.model.reply import Reply
from turnchain.model.streams import AsyncStream, Stream
from turnchain.trimming.summary import WrittenSummary
from turnchain.trimming.window import Window


class InProcess:
    """A copy of whatever holds this shares it, and a pickle holds None in its place."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@dataclass(eq=False, repr=False)
class Turn(InProcess):
    """A question on its way to an answer."""

    base: History
    """The conversation as it was when the turn began."""
    name: str | None
    on_failure: Callable[[], None]
    messages: list[Message] = field(default_factory=list)
    announced: str | None = None
    """The question, if it was asked before it was put, as engines that retrieve do."""
    replies: list[Reply] = field(default_factory=list)
    summary: WrittenSummary | None = None
    """The one in the window that was last handed out for it."""
    stream: Stream | AsyncStream | None = None
    was_read: bool = False
    awaits_answer: bool = False
    has_failed: bool = False
    was_withdrawn: bool = False
    """The memory was set or reset meanwhile, by another caller."""
    is_over: bool = False

    @property
    def history(self) -> History:
        return self.base + self.messages if self.messages else self.base

    @property
    def question(self) -> str | None:
        return next((message.content for message in reversed(self.messages) if message.role == "user"), self.announced)

    def has_put(self, question: str) -> bool:
        return self.announced is None and self.question == question

    def fail(self) -> None:
        self.has_failed = True
        self.on_failure()

    def is_asked_by(self, variables: Iterable[Any]) -> bool:
        """Whether a prompt template is being filled with this turn's question, or with the LLM's rewording of it."""
        if self.announced is None or self.is_over:
            return False
        asked = {self.announced.strip(), *(reply.text.strip() for reply in self.replies[-1:])}
        return any(isinstance(value, str) and value.strip() in asked for value in variables)


ambient: ContextVar[Turn | None] = ContextVar("turnchain_turn", default=None)
"""The turn that this thread or task has begun. Stock engines pass nothing from a `get` to the `put` that follows."""


@dataclass(frozen=True, eq=False, repr=False)
class Link(InProcess):
    turn: Turn | None
    window: Window | None = None
    """On a message that a memory handed out: the window that it is a part of."""
    reply: Reply | None = None
    """On an answer."""


NO_LINK = Link(None)


class LinkedMessage(MarkedMessage):
    _link: Link | None = PrivateAttr(default=None)


def link_of(message: ChatMessage) -> Link:
    return (message._link if isinstance(message, LinkedMessage) else None) or NO_LINK


def issue(turn: Turn, window: Window) -> list[ChatMessage]:
    """The window's messages, from which the LLM can tell the whole history and the turn."""
    turn.summary = window.summary
    messages, link = to_llamaindex(window.history, LinkedMessage), Link(turn, window)
    for message in messages:
        message._link = link
    return messages
