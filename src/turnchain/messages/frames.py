"""What stood around a conversation in the request behind a reply: a system prompt, examples, an agent's notes.

It is kept among the reply's inputs, so that the request can be put together again from the conversation alone.
"""

from collections.abc import Iterable
from dataclasses import replace

from turnchain.errors import SnapshotError
from turnchain.messages import canonical, snapshot
from turnchain.messages.history import History
from turnchain.messages.message import Inputs, Message

# "span" is the number of the conversation's messages that stood between the two, where that is not all of them.
PARTS = ("opening", "span", "closing")
_LONGEST_OPENING = 1024


def likely_opening(request: History) -> Inputs:
    """The system messages and pins that a request starts with, which whoever stores the reply may leave out."""
    opening: list[Message] = []
    for index in range(min(len(request), _LONGEST_OPENING)):
        if not ((message := request[index]).pinned or message.role == "system"):
            break
        opening.append(message)
    return _written("opening", opening)


def framed(answer: Message, request: History, name: str, conversation: History) -> Message:
    """`answer`, which replied to `request` and is to follow `conversation`, with all that the two differ in."""
    head = request.head(name)
    is_shared = head and conversation[: head.length].sha256 == head.sha256
    start, span = (head.start, head.length) if head and is_shared else (0, 0)
    frame, closing = _written("opening", request[:start]), request.tip.since(start + span)
    if span + len(closing) != len(conversation) or closing != conversation.tip.since(span):
        frame += (("span", str(span)), *_written("closing", closing))
    return replace(answer, inputs=(*(pair for pair in answer.inputs if pair[0] not in PARTS), *frame))


def request_behind(history: History, index: int) -> History:
    """The messages that the reply at `index` answered, as far as its inputs tell. The caller checks their hash."""
    answer = history[index]
    assert answer.receipt
    opening, closing = (_read(answer.inputs, part) for part in ("opening", "closing"))
    if span := dict(answer.inputs).get("span"):
        return History.raw([opening, history[: int(span) if span.isdecimal() else 0], closing])
    missing = answer.receipt.request_length - index
    # With nothing missing, the request was the end of the conversation: a window that was passed as a plain list.
    return History.raw([opening[:missing], history[:index]]) if missing > 0 else history[-missing:index]


def is_framed(answer: Message) -> bool:
    return any(name == "span" for name, _ in answer.inputs)


def _written(part: str, messages: Iterable[Message]) -> Inputs:
    shown = (replace(message, receipt=None, inputs=()) for message in messages)
    return tuple((part, canonical.dumps([message.to_dict(), message.marks()])) for message in shown)


def _read(inputs: Inputs, part: str) -> list[Message]:
    try:
        return [snapshot.read_record(*canonical.parse(text)[:2]) for name, text in inputs if name == part]
    except (KeyError, TypeError, ValueError) as error:
        raise SnapshotError(f"A reply's {part} is malformed: {error}") from error
