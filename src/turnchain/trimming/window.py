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
from turnchain.trimming.edits import Edits
from turnchain.trimming.rule import Rule
from turnchain.trimming.summary import WrittenSummary

FOLDED_SYSTEM = "folded_system"
"""The adjustment that lets a system prompt be joined to the history's own."""


@dataclass(frozen=True)
class Passage:
    """A retrieved text as it reached the prompt. `index` is its rank among those given."""

    index: int
    text: str
    shortened: bool = False
    label: str = ""
    """Where it came from, if its metadata says."""
    source: Any = field(default=None, compare=False, repr=False)

    @property
    def number(self) -> int:
        """What the model cites it by."""
        return self.index + 1


@dataclass(frozen=True)
class Window(Drawable):
    """`source`, which is never changed, and the `edits` that make a prompt of it. `tokens` is None until counted."""

    source: History
    edits: Edits = Edits()  # noqa: RUF009
    tokens: int | None = None
    passages: tuple[Passage, ...] = field(default=(), repr=False)
    adjustments: tuple[str, ...] = field(default=(), repr=False)
    """What else happened on the way here, for the receipt."""
    count: Count | None = field(default=None, compare=False, repr=False)
    upcoming: Callable[[int], Indices | None] | None = field(default=None, compare=False, repr=False)
    """Predicts `dropped` after the next cut, if it is within so many turns, so that a model can prepare for it."""
    rule: Rule | None = field(default=None, compare=False, repr=False)
    """How it was trimmed, so that a later trim recalls and summarises in the same way."""

    @classmethod
    def of(cls, value: Any) -> Window:
        """The window that `value` carries, or one that shows all of its messages."""
        if isinstance(carried := getattr(value, "window", value), Window):
            return carried
        return cls(History.raw(value))

    @cached_property
    def history(self) -> History:
        """The messages as the model sees them."""
        return self.edits.apply(self.source)

    def to_history(self) -> History:
        return self.history

    @property
    def dropped(self) -> Indices:
        """The positions in `source` of the messages that are left out."""
        return self.edits.dropped

    @property
    def shortened(self) -> Indices:
        """The positions of the tool results that are shown in part."""
        return Indices.of(cut.position for cut in self.edits.shortened)

    @property
    def recalled(self) -> Indices:
        """The positions of the dropped messages that are quoted before the question, whole or in part."""
        return Indices.of(excerpt.position for excerpt in self.edits.recalled)

    @property
    def summary(self) -> WrittenSummary | None:
        return self.edits.summary

    @property
    def context(self) -> str:
        """The retrieved text that stands before the question, in this prompt only."""
        return self.edits.context

    def edited(self, **changes: Any) -> Window:
        return replace(self, edits=replace(self.edits, **changes), tokens=None)

    def around(self, seen: History, start: int) -> Window | None:
        """This window with what stands before and after it in `seen`, provided that it is at `start`, unchanged."""
        messages, kept = list(seen), list(self.history)
        before, after = messages[:start], messages[start + len(kept) :]
        if messages[start : start + len(kept)] != kept or any(message.role == "system" for message in after):
            return None
        window = self.extended(History(after)) if after else self
        return window.after(before) if before else window

    def extended(self, messages: Any) -> Window:
        """This window with `messages` added at the end. An answer among them keeps the summary for later turns."""
        messages = History.of(messages)
        if self.summary and any(message.role == "assistant" for message in messages):
            messages = History(list(map(self.summary.keep_on, messages)))
        longer = replace(self, source=self.source + messages, tokens=None)
        return replace(longer.edited(context=""), passages=()) if messages.tip.last_user else longer

    def after(self, opening: History | Sequence[Message]) -> Window:
        """This window with `opening` put first."""
        by, upcoming = len(opening), self.upcoming
        return replace(
            self,
            source=History.raw(opening).joined(self.source),
            edits=self.edits.shifted(by),
            tokens=None,
            upcoming=upcoming and (lambda turns: (dropped := upcoming(turns)) and dropped.shifted(by)),
        )

    def bars(self) -> Bars:
        facts = [f"{len(self.history):,} of {len(self.source):,} messages kept"]
        edited = {"shortened": self.shortened, "recalled": self.recalled}
        facts += [f"{len(indices):,} {name}" for name, indices in edited.items() if indices]
        facts += [] if self.tokens is None else [f"{self.tokens:,} tokens"]
        cost = self._text_tokens if self.count else None
        summary = self.summary.text if self.summary else ""
        return Bars(self.source, edited | {"dropped": self.dropped}, cost, ", ".join(facts), summary)

    def _text_tokens(self, message: Message) -> int:
        """The tokens of a message's own text. Markup is left out: templates do not spend it message by message."""
        assert self.count
        text = message.content + "".join(call.name + call.arguments_json for call in message.tool_calls)
        empty = self.count(History().append("user", ""))
        return self.count(History().append("user", text, images=message.images)) - empty

    def __reduce__(self) -> tuple[Any, ...]:
        return Window, tuple(getattr(self, item.name) for item in fields(self) if item.compare)
