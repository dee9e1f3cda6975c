"""The storage behind a History: a persistent linked list with running totals and a running hash."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from turnchain.errors import LimitError
from turnchain.messages.message import Message

MAX_MESSAGES = 1_000_000
_MARKUP_WEIGHT, _IMAGE_WEIGHT = 20, 2000
_BULKY_BYTES, _STUB_WEIGHT = 1200, 400
_HASH_EVERY = 32
_GRAFT_FROM = 32


def snapshot_opening(version: int) -> str:
    return f'{{"schema_version":{version},"messages":['


def weight(message: Message) -> int:
    """A message's rough size in bytes, template markup included. Trimming uses it to guess, never to decide a fit."""
    text = message.content
    size = _MARKUP_WEIGHT + (len(text) if text.isascii() else len(text.encode()))
    size += _IMAGE_WEIGHT * len(message.images)
    for call in message.tool_calls:
        size += 2 * _MARKUP_WEIGHT + len(call.name) + len(call.arguments_json)
    return size


def is_bulky(message: Message) -> bool:
    """Whether trimming may cut it down to a few lines once the model has read it."""
    return (
        message.role == "tool" and not message.pinned and len(message.content[:_BULKY_BYTES].encode()) >= _BULKY_BYTES
    )


class Link:
    """A message and, through `parent`, all before it.

    `jump` is a skew-binary skip pointer: made in constant time, it finds any ancestor in logarithmic time.
    `last_pin`, `last_system` and `last_user` are the lengths at which such a message last came, or 0.
    `weight` adds up the messages' rough sizes, and `short_weight` does so with bulky results cut down.
    """

    __slots__ = (
        "graft",
        "hashes",
        "jump",
        "last_pin",
        "last_system",
        "last_user",
        "length",
        "message",
        "parent",
        "short_weight",
        "version",
        "weight",
    )
    graft: tuple[list[Message], Link] | None
    hashes: dict[int, Any] | None
    jump: Link
    last_pin: int
    last_system: int
    last_user: int
    length: int
    message: Message
    parent: Link
    short_weight: int
    version: int
    weight: int

    def then(self, message: Message) -> Link:
        link = Link()
        link.length = length = self.length + 1
        if length > MAX_MESSAGES:
            raise LimitError(f"A history holds at most {MAX_MESSAGES:,} messages. Slice it, or start another.")
        jump, role = self.jump, message.role
        link.jump = jump.jump if self.length - jump.length == jump.length - jump.jump.length else self
        link.parent, link.message = self, message
        size = weight(message)
        link.weight = self.weight + size
        link.short_weight = self.short_weight + (_STUB_WEIGHT if role == "tool" and is_bulky(message) else size)
        link.last_pin = length if message.pinned else self.last_pin
        link.last_system = length if role == "system" else self.last_system
        link.last_user = length if role == "user" else self.last_user
        is_plain = message.is_plain and (role != "system" or length == 1)
        link.version = self.version if is_plain else 3 if message.images else max(self.version, 2)
        link.hashes = link.graft = None
        return link

    def extend(self, messages: Iterable[Message]) -> Link:
        link = self
        for message in messages:
            link = link.then(message)
        return link

    def join(self, tail: Link) -> Link:
        """This chain followed by `tail`.

        A chat puts the same opening before a growing history on every turn. The result is noted on the history's
        tip, so that the next turn links (and hashes) only what is new.
        """
        if not self.length:
            return tail
        if tail.length < _GRAFT_FROM or tail.length < self.length:
            return self.extend(tail.since(0))
        opening, base, start = self.since(0), self, 0
        for link in tail.back():
            if graft := link.graft:
                link.graft = None
                if [(m, m.marks()) for m in graft[0]] == [(m, m.marks()) for m in opening]:
                    base, start = graft[1], link.length
                break
        joined = base.extend(tail.since(start))
        tail.graft = (opening, joined)
        return joined

    def first(self, holds: Callable[[Link], bool]) -> Link:
        """The shortest prefix for which `holds`, which must be true here and stay true as a chain grows."""
        link = self
        while link.length and holds(link.parent):
            link = link.jump if holds(link.jump) else link.parent
        return link

    def prefix(self, length: int) -> Link:
        link = self
        while link.length > length:
            link = link.jump if link.jump.length >= length else link.parent
        return link

    def back(self) -> Iterator[Link]:
        link = self
        while link.length:
            yield link
            link = link.parent

    def since(self, start: int) -> list[Message]:
        link, messages = self, []
        for _ in range(self.length - start):
            messages.append(link.message)
            link = link.parent
        messages.reverse()
        return messages

    def sha256(self) -> str:
        state = (self.hashes or self._hash())[self.version].copy()
        state.update(b"]}")
        return str(state.hexdigest())

    def take_over_hashing(self, earlier: Link) -> bool:
        """If this chain continues an equal one, it need not hash those messages again. Says whether it does."""
        if earlier.length > self.length:
            return False
        own = self.prefix(earlier.length)
        if not all(mine.message == theirs.message for mine, theirs in zip(own.back(), earlier.back(), strict=True)):
            return False
        if hashed := next((link for link in earlier.back() if link.hashes), None):
            own.prefix(hashed.length).hashes = hashed.hashes
        return True

    def _hash(self) -> dict[int, Any]:
        # The version opens a snapshot, so 1 and 2 are both hashed until a message rules version 1 out. Images are rare
        # enough that the first one may hash all before it again.
        versions = (1, 2) if self.version == 1 else (self.version,)
        unhashed, link = [], self
        while link.hashes is None or self.version not in link.hashes:
            unhashed.append(link)
            link = link.parent
        states = {version: link.hashes[version].copy() for version in versions}
        for link in reversed(unhashed):
            data = (("," if link.length > 1 else "") + link.message.to_json()).encode()
            for state in states.values():
                state.update(data)
            if link.length % _HASH_EVERY == 0 and link.version in states and link is not self:
                link.hashes = {version: state.copy() for version, state in states.items()}
        self.hashes = states
        return states


EMPTY = Link()
EMPTY.parent = EMPTY.jump = EMPTY
EMPTY.length = EMPTY.weight = EMPTY.short_weight = EMPTY.last_pin = EMPTY.last_system = EMPTY.last_user = 0
EMPTY.version = 1
EMPTY.graft = None
EMPTY.hashes = {version: hashlib.sha256(snapshot_opening(version).encode()) for version in (1, 2, 3)}
