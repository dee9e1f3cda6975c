"""Window: the part of a history that a model is to see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from turnchain.messages.display import Bars, Drawable
from turnchain.messages.history import History
from turnchain.messages.indices import Indices
from turnchain.messages.message import Message
from turnchain.trimming.counters import Count

FOLDED_SYSTEM = "folded_system"
"""The adjustment that lets a system prompt be joined to the history's own."""


@dataclass(frozen=True)
class Passage:
    """A retrieved text as it reached the prompt. `index` is its rank among those given."""

    index: int
    text: str
    shortened: bool = False
    source: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Window(Drawable):
    """`source` less the messages at `dropped`. `tokens` is None until it has been counted."""

    source: History
    dropped: Indices = Indices()  # noqa: RUF009
    tokens: int | None = None
    context: str = field(default="", repr=False)
    """Retrieved text that stands before the current question, in this prompt only."""
    passages: tuple[Passage, ...] = field(default=(), repr=False)
    adjustments: tuple[str, ...] = field(default=(), repr=False)
    """What an adapter changed on the way here, for the receipt."""
    count: Count | None = field(default=None, compare=False, repr=False)
    upcoming: Callable[[], Indices | None] | None = field(default=None, compare=False, repr=False)
    """Predicts `dropped` after the next cut, if one is near, so that a model can prepare for it."""

    @classmethod
    def of(cls, value: Any) -> "Window":
        """The window that `value` carries, or one that shows all of its messages."""
        if isinstance(carried := getattr(value, "window", value), Window):
            return carried
        return cls(History.raw(value))

    @cached_property
    def history(self) -> History:
        """The kept messages."""
        return wrap_question(self.source.without(self.dropped), self.context)

    def to_history(self) -> History:
        return self.history

    def around(self, seen: History, start: int) -> "Window | None":
        """This window with what stands before and after it in `seen`, provided that it is at `start`, unchanged."""
        messages, kept = list(seen), list(self.history)
        before, after = messages[:start], messages[start + len(kept) :]
        if messages[start : start + len(kept)] != kept or any(message.role == "system" for message in after):
            return None
        window = self.extended(History(after)) if after else self
        return window.after(before) if before else window

    def extended(self, messages: History) -> "Window":
        """This window with `messages` added at the end."""
        if messages.tip.last_user:
            return Window(self.source + messages, self.dropped, upcoming=self.upcoming)
        return replace(self, source=self.source + messages, tokens=None)

    def after(self, opening: History | Sequence[Message]) -> "Window":
        """This window with `opening` put first."""
        by, upcoming = len(opening), self.upcoming
        return replace(
            self,
            source=History.raw(opening).joined(self.source),
            dropped=self.dropped.shifted(by),
            tokens=None,
            upcoming=upcoming and (lambda: (dropped := upcoming()) and dropped.shifted(by)),
        )

    def bars(self) -> Bars:
        title = f"{len(self.history):,} of {len(self.source):,} messages kept"
        if self.tokens is not None:
            title += f", {self.tokens:,} tokens"
        return Bars(self.source, self.dropped, self._text_tokens if self.count else None, title)

    def _text_tokens(self, message: Message) -> int:
        """The tokens of a message's own text. Markup is left out: templates do not spend it message by message."""
        assert self.count
        text = message.content + "".join(call.name + call.arguments_json for call in message.tool_calls)
        return self.count(History().append("user", text, images=message.images)) - self.count(
            History().append("user", "")
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Window, tuple(getattr(self, item.name) for item in fields(self) if item.compare)


def wrap_question(history: History, prefix: str, suffix: str = "") -> History:
    """`history` with text put around its last user message."""
    position = history.tip.last_user - 1
    if position < 0 or not (prefix or suffix):
        return history
    question, *rest = history.tip.since(position)
    wrapped = replace(question, content=prefix + question.content + suffix)
    return History.at(history.tip.prefix(position).extend([wrapped, *rest]))
