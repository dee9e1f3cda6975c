"""What trimming must keep, and where it may cut."""

from bisect import bisect_right
from collections.abc import Iterator

from turnchain.messages.chain import Link
from turnchain.messages.history import History
from turnchain.messages.indices import Indices


class Unprotected:
    """The plain rule: nothing has to stay, and a cut may fall between any two messages."""

    def __init__(self, history: History) -> None:
        self.tip = history.tip
        self.parts: dict[str, Indices] = {}
        self.standing = self.fixed = Indices()

    @property
    def opening(self) -> Indices:
        """The system prompt and pins that the history starts with. Unlike later pins, they never change."""
        return Indices(span for span in self.standing.ranges[:1] if span[0] == 0)

    def cut_before(self, index: int) -> int:
        """The nearest place at or before `index` where a cut may fall."""
        return index

    def cut_after(self, index: int) -> int:
        """The nearest place past `index` where a cut may fall."""
        places = range(self.tip.length + 1)
        return min(bisect_right(places, index, lo=index, key=self.cut_before), self.tip.length)


class Protected(Unprotected):
    """Cuts fall before a user turn or, inside the current turn, before a tool call."""

    def __init__(self, history: History) -> None:
        super().__init__(history)
        length, self.question = len(history), history.tip.last_user - 1
        systems = Indices((link.length - 1, link.length) for link in self._marked("last_system"))
        pins = Indices(span for link in self._marked("last_pin") for span in self._needed_with(link))
        question = Indices([(self.question, self.question + 1)] if self.question >= 0 else [])
        latest = Indices([(max(self._step_start(length - 1), self.question + 1), length)] if length else [])
        self.standing = systems | pins
        self.fixed = self.standing | question | latest
        self.parts = {"system message": systems, "pinned messages": pins, "question": question, "latest step": latest}

    def cut_before(self, index: int) -> int:
        if index >= self.tip.length:
            return self.tip.length
        if index > self.question:
            return self._step_start(index)
        return max(self.tip.prefix(index + 1).last_user - 1, 0)

    def _marked(self, pointer: str) -> Iterator[Link]:
        link = self.tip
        while length := getattr(link, pointer):
            link = link.prefix(length)
            yield link
            link = link.parent

    def _step_start(self, index: int) -> int:
        """Where the call and results that `index` belongs to begin."""
        link = self.tip.prefix(index + 1)
        while link.length > 1 and link.message.role == "tool":
            link = link.parent
        return link.length - 1

    def _needed_with(self, pinned: Link) -> Iterator[tuple[int, int]]:
        """A pin keeps its call or results, and its turn's question and answer, so that roles still alternate."""
        index = pinned.length - 1
        yield self._step(index)
        if pinned.last_user:
            yield pinned.last_user - 1, pinned.last_user
        if 0 < pinned.last_user < self.tip.last_user:
            next_question = self.tip.first(lambda link: link.last_user > pinned.last_user)
            yield self._step(next_question.length - 2)

    def _step(self, index: int) -> tuple[int, int]:
        stop = index + 1
        while stop < self.tip.length and self.tip.prefix(stop + 1).message.role == "tool":
            stop += 1
        return self._step_start(index), stop
