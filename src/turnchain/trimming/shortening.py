"""Which tool results to shorten, and to what."""

from collections.abc import Iterable, Sequence

from turnchain.messages.chain import Link, is_bulky
from turnchain.messages.history import History
from turnchain.messages.indices import Indices, Shortening
from turnchain.trimming.cuts import roundest_between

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


def in_last_two_turns(history: History, stubs: Sequence[Shortening]) -> int:
    """How many of `stubs` are in the turn of the newest bulky result, or in the turn before it."""
    newest = history.tip.first(lambda link: _bulk(link) >= _bulk(history.tip))
    since = history.tip.prefix(max(newest.last_user - 1, 0)).last_user
    return sum(stub.position >= since for stub in stubs)


def steadiest(history: History, stubs: Sequence[Shortening], fewest: int, most: int) -> int:
    """How many of the newest `stubs` to show whole, from `fewest` to `most`, so that the same one stays the first.

    Each result has a fixed stretch of byte offsets. The first whole one is that with the roundest offset in reach.
    """
    starts = [_bulk(history.tip.prefix(stub.position)) for stub in stubs]
    ends = [_bulk(history.tip.prefix(stub.position + 1)) for stub in stubs]
    offset = roundest_between(starts[-most] + 1, ends[-fewest] if fewest else _bulk(history.tip))
    return sum(end >= offset for end in ends)


def heaviest_moment(history: History, stubs: Sequence[Shortening], most_bytes: float) -> int:
    """The length at which `history` took the most room, its latest results being whole. Larger ones are passed over."""

    def room(length: int) -> int:
        then = History.at(history.tip.prefix(length))
        whole = _bulk(then.tip) - _bulk(then.tip.prefix(latest_results(then).start))
        return then.tip.short_weight + whole if whole <= most_bytes or length == len(history) else 0

    def end_of_results(position: int) -> int:
        return next(index for index in range(position, len(history)) if history[index].role != "tool")

    return max([len(history), *(end_of_results(stub.position) for stub in stubs)], key=room)


def _bulk(link: Link) -> int:
    """The bytes that stubs would save, up to here."""
    return link.weight - link.short_weight


def to_length(history: History, indices: Iterable[int], length: int) -> tuple[Shortening, ...]:
    """Cut each of these messages to `length` characters: two thirds from its head, and the rest from its tail."""
    return tuple(
        Shortening(index, length - length // 3, length // 3)
        for index in indices
        if not history[index].pinned and len(history[index].content) > length + _SMALLEST_GAP
    )
