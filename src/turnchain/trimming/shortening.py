"""Which tool results to shorten, and to what."""

from collections.abc import Iterable

from turnchain.messages.chain import is_bulky
from turnchain.messages.history import History
from turnchain.messages.indices import Indices, Shortening

_STUB_HEAD_BYTES, _STUB_TAIL_BYTES = 200, 100
# Leaving out less than this would save less than the note about it takes.
_SMALLEST_GAP = 120


def latest_results(history: History) -> range:
    """The results that the model has yet to read."""
    start = len(history)
    while start and history[start - 1].role == "tool":
        start -= 1
    return range(start, len(history))


def stubs(history: History, dropped: Indices) -> tuple[Shortening, ...]:
    """Each old bulky result as a few lines. Their size is fixed, so the prompt's start stays as it is."""
    old = (dropped | Indices([(latest_results(history).start, len(history))])).complement(len(history))
    found = []
    for start, stop in old.ranges:
        for index, message in enumerate(history.tip.prefix(stop).since(start), start):
            if is_bulky(message):
                head = message.content[:_STUB_HEAD_BYTES].encode()[:_STUB_HEAD_BYTES].decode(errors="ignore")
                tail = message.content[-_STUB_TAIL_BYTES:].encode()[-_STUB_TAIL_BYTES:].decode(errors="ignore")
                found.append(Shortening(index, len(head), len(tail)))
    return tuple(found)


def to_length(history: History, indices: Iterable[int], length: int) -> tuple[Shortening, ...]:
    """Cut each of these messages to `length` characters: two thirds from its head, and the rest from its tail."""
    return tuple(
        Shortening(index, length - length // 3, length // 3)
        for index in indices
        if not history[index].pinned and len(history[index].content) > length + _SMALLEST_GAP
    )
