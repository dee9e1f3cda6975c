"""Ledger: a memory's conversation and its open turns. It decides which turn each `get` and `put` belongs to."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from turnchain.errors import ConflictError
from turnchain.llamaindex.links import InProcess, Link, Turn
from turnchain.messages import commits
from turnchain.messages.history import History
from turnchain.messages.message import Message
from turnchain.model.reply import Reply
from turnchain.trimming.search import largest

if TYPE_CHECKING:
    from turnchain.store import Store

# A turn whose agent has crashed is never closed, so only so many are remembered.
_MOST_OPEN = 256


def ends_turn(message: Message) -> bool:
    return message.role in ("assistant", "system") and not message.tool_calls


class Ledger(InProcess):
    """`publish` is told the history after each change, and how many of its last messages are in open turns."""

    def __init__(self, store: Store | None, name: str | None, publish: Callable[[History, int], None]) -> None:
        self._store, self._name, self.publish = store, name, publish
        self._key = name or "this memory"
        self._kept = History().as_loaded(self._key)
        self._open: list[Turn] = []
        self._restored: Turn | None = None
        self._lock = threading.RLock()

    def start(self, history: History, pending: int | None) -> None:
        """`pending` is None for a new memory, whose history seeds an empty name. A restored one writes nothing."""
        settled = history[: len(history) - (pending or 0)].as_loaded(self._key)
        if not self._store:
            self._kept = settled
        elif not self._load() and pending is None:
            self._kept = self._store.save(self._key, history)
        if pending:
            self._restored = Turn(settled, self._name, self.show, list(history[len(settled) :]))
            self._open.append(self._restored)
        self.show()

    def _load(self) -> History:
        if self._store:
            self._kept = self._store.load(self._key, missing_ok=True)
        return self._kept

    def _is_current(self, turn: Turn) -> bool:
        return turn.base == self._kept and not turn.was_withdrawn

    def _live(self) -> list[Turn]:
        return [turn for turn in self._open if self._is_current(turn) and not turn.has_failed]

    def show(self) -> None:
        with self._lock:
            pending = [message for turn in self._live() for message in turn.messages]
            self.publish(self._kept + pending, len(pending))

    def catch_up(self) -> None:
        with self._lock:
            self._load()
            self.show()

    def _own(self, turn: Turn | None) -> Turn | None:
        return turn if turn and turn.on_failure == self.show and not turn.is_over else None

    def _close(self, turn: Turn) -> None:
        turn.is_over = True
        self._open = [other for other in self._open if other is not turn]

    def _new(self, announced: str | None = None) -> Turn:
        return Turn(self._kept, self._name, self.show, announced=announced)

    def _take_unread(self, turn: Turn) -> None:
        """Questions that were put before this turn's, and that nobody has asked a model, become a part of it."""
        earlier = self._open[: self._open.index(turn)] if turn in self._open else []
        for other in reversed(earlier):
            if not (other.was_read or other.was_withdrawn) and other.base == turn.base:
                turn.messages[:0] = other.messages
                self._close(other)

    def reading(self, question: str | None, ambient: Turn | None) -> Turn:
        """The turn that a `get` is for. Agents give `question` after they have put it, and engines before."""
        with self._lock:
            self._load()
            ambient = self._own(ambient)
            if ambient and ambient.messages and self._is_read_again(ambient, question):
                turn = ambient
            elif found := [turn for turn in self._open if self._is_read_elsewhere(turn, question)]:
                self._take_unread(turn := found[-1])
            else:
                turn = self._following(ambient, question)
            turn.was_read, turn.has_failed = True, False
            self.show()
            return turn

    def announce(self, question: str) -> Turn:
        """A new turn, for a caller that holds on to it and puts the question together with its answer."""
        with self._lock:
            self._load()
            turn = self._following(next((turn for turn in self._live() if not turn.was_read), None), question)
            turn.was_read = True
            return turn

    def _is_read_again(self, turn: Turn, question: str | None) -> bool:
        if turn.was_withdrawn or (self._store and turn.was_read and turn.base != self._kept):
            return False
        return question is None or turn.has_put(question)

    def _is_read_elsewhere(self, turn: Turn, question: str | None) -> bool:
        """Each step of an agent runs in a task of its own."""
        if turn.has_failed or turn.was_withdrawn:
            return False
        if question is None:
            return self._is_current(turn)
        return turn.has_put(question) and (self._is_current(turn) or not self._store)

    def _following(self, ambient: Turn | None, announced: str | None) -> Turn:
        """A new turn. It takes over what the caller has put so far, except for a question that failed."""
        turn = self._new(announced)
        restored = self._restored if self._restored and self._is_current(self._restored) else None
        for earlier in (restored, ambient):
            if not earlier or earlier.is_over or earlier.was_withdrawn:
                continue
            if earlier.has_failed or not earlier.awaits_answer:
                questions = [index for index, message in enumerate(earlier.messages) if message.role == "user"]
                turn.messages += earlier.messages[: max(questions, default=0) if earlier.has_failed else None]
                self._close(earlier)
        if turn.messages:
            self._open.append(turn)
        return turn

    def put(self, messages: Sequence[Message], links: Sequence[Link], ambient: Turn | None) -> Turn:
        """Add `messages` to their turn, and commit it if they end it."""
        with self._lock:
            turn = self._turn_of(messages, links, self._own(ambient))
            added = [
                kept for message, link in zip(messages, links, strict=True) for kept in _as_given(message, link, turn)
            ]
            # This refuses a second system message before anything has changed.
            turn.history + added
            turn.messages += added
            turn.replies += [link.reply for link in links if link.reply and link.turn is not turn]
            turn.awaits_answer &= not any(message.role == "assistant" for message in added)
            if turn not in self._open:
                self._open = [*self._open[-_MOST_OPEN:], turn]
            try:
                if ends_turn(added[-1]):
                    self._commit(turn)
            finally:
                self.show()
            return turn

    def _turn_of(self, messages: Sequence[Message], links: Sequence[Link], ambient: Turn | None) -> Turn:
        first = messages[0]
        linked = next((link.turn for link in links if link.reply and self._own(link.turn)), None)
        if first.role == "user":
            for turn in (linked, ambient):
                if turn and turn.announced == first.content and turn.messages[-1:] != [first]:
                    return turn
            self._load()
            return self._following(ambient, None)
        if linked and linked.messages:
            return linked
        if linked and linked.announced is not None:
            # An agent whose turn was overtaken. Its answer must not be stored without its question.
            return next((turn for turn in reversed(self._open) if turn.question == linked.announced), linked)
        answered = [turn for turn in self._open if _written_as(first, turn)]
        if ambient and ambient.messages and (ambient in answered or not answered):
            return ambient
        candidates = (
            answered
            or self._live()
            or [turn for turn in self._open if turn is self._restored and not turn.was_withdrawn]
        )
        if sum(turn.was_read for turn in candidates) > 1:
            raise ConflictError(
                "Several turns are under way in this memory, and this answer does not tell whose it is. "
                "Put the LLM's own message, or give each caller a memory.",
                History.raw(messages),
            )
        self._load()
        return candidates[-1] if candidates else linked or self._new()

    def _commit(self, turn: Turn) -> None:
        self._take_unread(turn)
        self._close(turn)
        history, requests = turn.history, [reply.history for reply in turn.replies]
        if turn.was_withdrawn:
            raise ConflictError("The memory was set or reset while this turn was under way. Ask again.", history)
        if self._store:
            self._kept = self._store.commit(self._key, history, requests)
        elif self._kept[: len(turn.base)] == turn.base:
            # With no store there is no other writer to ask again, so an overlapping turn goes after those that landed.
            self._kept = commits.extended(self._key, self._kept, history, len(turn.base), requests)
        else:
            self._kept = commits.committed(self._key, self._kept, history, requests)

    def replace(self, history: History, ambient: Turn | None) -> None:
        with self._lock:
            if own := self._own(ambient):
                self._close(own)
            for turn in self._open:
                # It stays open, so that its answer is refused and not filed elsewhere.
                turn.was_withdrawn = True
            if self._store:
                stored = self._load()
                shared = largest(min(len(stored), len(history)), lambda length: stored[:length] == history[:length])
                if shared < len(stored):
                    self._store.rewind(self._key, shared)
                history = self._store.save(self._key, stored[:shared] + history[shared:])
            self._kept = history.as_loaded(self._key)
            self.show()


def _as_given(message: Message, link: Link, turn: Turn) -> list[Message]:
    """What the model wrote, in place of what an engine has made of it."""
    is_linked = link.reply and _is_same(message, link.reply)
    written = [link.reply.message] if link.reply and is_linked else _written_as(message, turn) or [message]
    return list(map(turn.summary.keep_on, written)) if turn.summary else written


def _is_same(message: Message, reply: Reply) -> bool:
    return message.content.strip() == reply.text.strip() and message.tool_calls == reply.tool_calls


def _written_as(message: Message, turn: Turn) -> list[Message]:
    """The replies of `turn` that `message` was rebuilt from, if it was."""
    if message.role != "assistant" or message.receipt or not turn.replies or not turn.awaits_answer:
        return []
    first, *later = turn.replies
    if _is_same(message, last := turn.replies[-1]):
        return [last.message]
    # ReActAgent joins its steps and their observations into one text.
    _, is_answered, answer = message.content.rpartition("\nAnswer: ")
    if message.content.startswith("Thought: ") and is_answered and answer.strip() in last.text:
        return [first.message, *(step for reply in later for step in reply.turn)]
    return []
