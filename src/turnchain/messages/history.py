"""History: an immutable conversation with a hash."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Unpack, overload

from turnchain.errors import ImageError, LimitError, MessageError, PartialReplyError, SystemPromptError
from turnchain.messages import export, files, snapshot
from turnchain.messages.canonical import MAX_NESTING
from turnchain.messages.chain import EMPTY, Link
from turnchain.messages.convert import ROLE_NAMES, message_fields, read_message
from turnchain.messages.display import Bars, Drawable
from turnchain.messages.indices import Indices
from turnchain.messages.kinds import MessageFields, Messages
from turnchain.messages.message import Message


class Head(NamedTuple):
    """The part of a history that was loaded from a store or a file. Whatever follows it is new."""

    name: str
    start: int
    length: int
    sha256: str


class History(Sequence[Message], Drawable):
    """A sequence of messages that never changes. Appending shares storage and takes constant time."""

    __slots__ = ("heads", "tip")
    tip: Link
    heads: tuple[Head, ...]

    def __init__(self, messages: Messages = None) -> None:
        found = read(messages)
        self.tip, self.heads = found.tip, found.heads
        if not _is_saved(messages):
            one_system(EMPTY, self.tip)

    @classmethod
    def at(cls, tip: Link, heads: tuple[Head, ...] = ()) -> History:
        history = object.__new__(cls)
        history.tip, history.heads = tip, heads
        return history

    @classmethod
    def of(cls, value: Messages) -> History:
        """Read strings, (role, text) pairs, OpenAI dicts, either framework's messages, or any step's output."""
        return value if isinstance(value, History) else cls(value)

    @classmethod
    def raw(cls, value: Messages) -> History:
        """Like `of`, but system messages may stand anywhere."""
        return read(value)

    def as_loaded(self, name: str) -> History:
        """These messages as what `name` holds. All that is appended or assembled after them is then new."""
        return History.at(self.tip, (Head(name, 0, len(self), self.sha256),))

    def head(self, name: str) -> Head | None:
        return next((head for head in self.heads if head.name == name), None)

    def joined(self, other: History) -> History:
        """Like `+`, but system messages may stand anywhere."""
        moved = (head._replace(start=head.start + len(self)) for head in other.heads)
        return History.at(self.tip.join(other.tip), (*self.heads, *moved))

    def append(
        self,
        role: Messages,
        content: str | None = None,
        *,
        allow_partial: bool = False,
        **fields: Unpack[MessageFields],
    ) -> History:
        """A longer history. Takes a role and its text, a message, or a `Reply` (whose turn is completed)."""
        if isinstance(role, str):
            if content is None and not fields:
                raise MessageError('append takes a role and its text, as in append("user", "Hello").')
            message = Message(ROLE_NAMES.get(role, role), "" if content is None else content, **fields)
            if message.role != "system":
                return History.at(self.tip.then(message), self.heads)
            added = EMPTY.then(message)
        elif content is not None or fields:
            raise MessageError("append takes either a role and its text, or one message or reply, not both.")
        else:
            added = read(getattr(role, "turn", role)).tip
            if hasattr(role, "turn") and self.tip.since(max(len(self) - added.length + 1, 0)) == added.parent.since(0):
                # What the reply answered is here already.
                added = EMPTY.then(added.message)
            if added.length and added.message.partial and not allow_partial:
                raise PartialReplyError(
                    "This reply was cut off. Raise max_tokens, or keep it as it is with allow_partial=True."
                )
        return History.at(self.tip.join(one_system(self.tip, added)), self.heads)

    def __add__(self, other: Messages) -> History:
        if hasattr(other, "turn"):
            return self.append(other)
        one_system(self.tip, (added := read(other)).tip)
        return self.joined(added)

    def __radd__(self, other: Messages) -> History:
        return History.of(other) + self

    def without(self, dropped: Indices) -> History:
        """The messages that remain. The cost follows them, not the dropped ones."""
        if not dropped.ranges:
            return self
        tip = EMPTY
        for start, stop in dropped.complement(len(self)).ranges:
            end = self.tip.prefix(stop)
            tip = tip.extend(end.since(start)) if start else end
        return History.at(tip)

    @property
    def sha256(self) -> str:
        """The SHA-256 of `to_json()`."""
        return self.tip.sha256()

    @property
    def system(self) -> str | None:
        """The text of the opening system message."""
        return self[0].content if self.tip.last_system and self[0].role == "system" else None

    @property
    def last_question(self) -> Message | None:
        """The latest message from the user."""
        return self[self.tip.last_user - 1] if self.tip.last_user else None

    def to_json(self, *, portable: bool = False) -> str:
        """The bare snapshot. `portable=True` refuses what the comfyui-llamacpp pack would refuse."""
        return snapshot.write(self.tip, portable=portable)

    @classmethod
    def from_json(cls, text: str | bytes) -> History:
        """Read what `to_json` wrote."""
        return cls.at(snapshot.read(files.single_document(text)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the snapshot with its pins, receipts and partial marks. The file is replaced whole or not at all."""
        files.write_atomically(path, snapshot.write_with_marks(self.tip))

    @classmethod
    def load(cls, path: str | os.PathLike[str], conversation: str | int | None = None) -> History:
        """Read a conversation file of any known format. `conversation` picks one, by key, number or title."""
        return cls.at(files.load(path, conversation))

    def to_document(self) -> dict[str, Any]:
        """What `save` writes, as JSON values. `of` reads it back."""
        return dict(files.single_document(snapshot.write_with_marks(self.tip)))

    def to_openai(self) -> list[dict[str, Any]]:
        """The messages as OpenAI's dicts."""
        return [export.to_openai(message) for message in self]

    def to_langchain(self) -> list[Any]:
        """The messages as LangChain's, with their marks."""
        return export.to_langchain(self)

    def to_llamaindex(self) -> list[Any]:
        """The messages as LlamaIndex's, with their marks."""
        return export.to_llamaindex(self)

    def bars(self) -> Bars:
        return Bars(self)

    def __len__(self) -> int:
        return self.tip.length

    def __iter__(self) -> Iterator[Message]:
        return iter(self.tip.since(0))

    def __reversed__(self) -> Iterator[Message]:
        return (link.message for link in self.tip.back())

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> History: ...
    def __getitem__(self, index: int | slice) -> Message | History:
        if not isinstance(index, slice):
            if not -len(self) <= index < len(self):
                raise IndexError(f"A history of {len(self)} messages has no message {index}.")
            return self.tip.prefix(index % len(self) + 1).message
        start, stop, step = index.indices(len(self))
        if step != 1:
            return History.raw(list(self)[index])
        end = self.tip.prefix(stop)
        if start:
            return History.at(EMPTY.extend(end.since(start)))
        return History.at(end, tuple(head for head in self.heads if head.start + head.length <= stop))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, History):
            return NotImplemented
        return self.tip is other.tip or (len(self) == len(other) and self.sha256 == other.sha256)

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __reduce__(self) -> tuple[Any, ...]:
        # A flat list: pickling the links would recurse once per message.
        return _unpickled, (list(self), self.heads)

    def _asdict(self) -> dict[str, Any]:
        """LangGraph's checkpointers keep this, and give it back to the constructor."""
        return {"messages": self.to_document() | {"heads": [list(head) for head in self.heads]}}

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        from pydantic_core import core_schema

        as_document = core_schema.plain_serializer_function_ser_schema(cls.to_document)
        return core_schema.no_info_plain_validator_function(cls.of, serialization=as_document)

    def __deepcopy__(self, memo: Any) -> History:
        return self

    def __repr__(self) -> str:
        return f"<History of {len(self)} messages, {self.sha256[:8]}>"


def _unpickled(messages: list[Message], heads: tuple[Head, ...]) -> History:
    return History.at(EMPTY.extend(messages), heads)


def _is_saved(value: Any) -> bool:
    return type(value) is dict and "turnchain_file" in value


def one_system(opening: Link, added: Link) -> Link:
    """Check that `added` may follow `opening`."""
    if added.last_system > (0 if opening.length else 1):
        raise SystemPromptError(
            f"A history has at most one system message, and only first; message "
            f"{opening.length + added.last_system - 1} is a system message. Remove it, or merge the texts yourself."
        )
    return added


def read(value: Any, depth: int = 0) -> History:
    """The messages in `value`, unchecked for the place of system messages."""
    if value is None:
        return History.at(EMPTY)
    if isinstance(value, History):
        return value
    if isinstance(value, Message):
        return History.at(EMPTY.then(value))
    if hasattr(value, "to_history"):
        return read(value.to_history())
    if _is_saved(value):
        return History.at(snapshot.read_with_marks(value), tuple(Head(*head) for head in value.get("heads", ())))
    if hasattr(value, "to_messages"):
        value = value.to_messages()
    elif isinstance(value, str) or message_fields(value) is not None:
        value = [value]
    elif isinstance(value, tuple) and len(value) == 2 and all(isinstance(part, str) for part in value):
        raise MessageError(f"The role {value[0][:40]!r} is not one of system, user, assistant, tool.")
    elif isinstance(value, Mapping | bytes) or not isinstance(value, Iterable) or hasattr(value, "model_fields_set"):
        raise MessageError(
            f"A {type(value).__name__} is not a message. Give text, a (role, text) pair, "
            "a dict with role and content, a framework's message, or a list of those."
        )
    if depth > MAX_NESTING:
        raise LimitError(f"Lists of messages may nest at most {MAX_NESTING} levels deep.")

    tip = EMPTY
    heads: tuple[Head, ...] = ()
    for position, item in enumerate(value):
        try:
            if isinstance(item, Message):
                tip = tip.then(item)
            elif isinstance(item, str):
                tip = tip.then(Message("user", item))
            elif (fields := message_fields(item)) is not None:
                tip = tip.then(read_message(fields))
            else:
                so_far = History.at(tip, heads).joined(read(item, depth + 1))
                tip, heads = so_far.tip, so_far.heads
        except (MessageError, ImageError) as error:
            raise type(error)(f"Message {position}: {error}") from error
    return History.at(tip, heads)
