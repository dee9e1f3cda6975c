"""A summary as a value. It is kept among the inputs of the replies that saw it, and so wherever they are stored."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from typing import Any

from turnchain.errors import SnapshotError
from turnchain.messages import canonical
from turnchain.messages.history import History
from turnchain.messages.message import Inputs, Message
from turnchain.messages.receipt import Receipt

NAME = "summary"
_OWN_INPUT = "summary:"
# Each reply holds the summary that it saw, so one that exists is near the end.
_FURTHEST_BACK = 1000


@dataclass(frozen=True)
class WrittenSummary:
    text: str
    covers: int = field(repr=False)
    """How many of the conversation's first messages it stands for, a system prompt apart."""
    sha256: str = field(repr=False)
    """The hash of those messages."""
    receipt: Receipt | None = field(default=None, repr=False)
    """None if a hosted model wrote it."""
    inputs: Inputs = field(default=(), repr=False, compare=False)
    """What its replay needs besides those messages."""

    def __str__(self) -> str:
        return self.text

    def end_in(self, history: History) -> int:
        """The index of the first message that it does not cover."""
        return self.covers + (history.system is not None)

    def is_of(self, history: History) -> bool:
        """False once a message that it covers has been edited or removed."""
        return self.end_in(history) <= len(history) and said_sha256(history[: self.end_in(history)]) == self.sha256

    def to_dict(self) -> dict[str, Any]:
        receipt = self.receipt and dict(self.receipt)
        return {"text": self.text, "covers": self.covers, "sha256": self.sha256, "receipt": receipt}

    @classmethod
    def from_dict(cls, record: Any, inputs: Inputs = ()) -> WrittenSummary:
        match record:
            case {"text": str(text), "covers": int(covers), "sha256": str(sha256), "receipt": receipt}:
                return cls(text, covers, sha256, receipt and Receipt.of(receipt), inputs)
        raise SnapshotError("The summary that was kept beside a reply is malformed.")

    @property
    def named_inputs(self) -> Inputs:
        """Its own inputs, under names that a reply's cannot have."""
        return tuple((_OWN_INPUT + name, text) for name, text in self.inputs)

    @classmethod
    def kept_on(cls, message: Message) -> WrittenSummary | None:
        if not message.inputs or (record := dict(message.inputs).get(NAME)) is None:
            return None
        own = ((name.removeprefix(_OWN_INPUT), text) for name, text in message.inputs if name.startswith(_OWN_INPUT))
        return cls.from_dict(canonical.parse(record), tuple(own))

    def keep_on(self, answer: Message) -> Message:
        """For an answer that does not hold it already, such as a hosted model's."""
        if answer.role != "assistant" or NAME in dict(answer.inputs):
            return answer
        return replace(answer, inputs=(*answer.inputs, (NAME, canonical.dumps(self.to_dict())), *self.named_inputs))


def latest_in(history: History) -> WrittenSummary | None:
    found = next(filter(None, map(WrittenSummary.kept_on, islice(reversed(history), _FURTHEST_BACK))), None)
    return found if found and found.is_of(history) else None


@lru_cache(64)
def said_sha256(history: History) -> str:
    """Leaves the system prompt out, since one that tells the time would outdate the summary on every turn."""
    return (history if history.system is None else history[1:]).sha256
