"""One message, and the tool calls it can hold."""

import base64
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any

from turnchain.errors import LimitError, MessageError
from turnchain.messages import canonical
from turnchain.messages.receipt import Receipt

ROLES = ("system", "user", "assistant", "tool")
MAX_IMAGES = 64
MAX_IMAGE_BYTES = 32 * 2**20
Inputs = tuple[tuple[str, str], ...]
"""Names, each with a value as JSON text."""


def check_text(value: object, what: str) -> None:
    if not isinstance(value, str):
        raise MessageError(f"{what} must be text, not {type(value).__name__}.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise MessageError(f"{what} has a lone surrogate at character {error.start}, which is not text.") from None


@dataclass(frozen=True, slots=True, init=False, repr=False)
class ToolCall:
    """A request to run a tool. Arguments are held as canonical JSON, so the call cannot change."""

    name: str
    arguments_json: str
    id: str

    def __init__(self, name: str, arguments: Mapping[str, Any] | str | None = None, id: str | None = None) -> None:
        check_text(name, "A tool call's name")
        if not name:
            raise MessageError("A tool call has no name.")
        try:
            value = canonical.parse(arguments) if arguments and isinstance(arguments, str) else arguments or {}
            if not isinstance(value, Mapping):
                raise TypeError(f"found {type(value).__name__}")
            text = canonical.dumps(canonical.normalise(value))
        except LimitError:
            raise
        except (TypeError, ValueError) as error:
            raise MessageError(f"The arguments of tool call {name!r} must be a JSON object: {error}.") from error
        check_text(text, "A tool call's arguments")
        id = id or call_id(name, text)
        check_text(id, "A tool call's id")
        for slot, item in (("name", name), ("arguments_json", text), ("id", id)):
            object.__setattr__(self, slot, item)

    @property
    def arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = canonical.parse(self.arguments_json)
        return arguments

    def to_dict(self) -> dict[str, Any]:
        return {"id": self.id, "name": self.name, "arguments": self.arguments}

    def __repr__(self) -> str:
        return f"ToolCall({self.name!r}, {self.arguments!r}, id={self.id!r})"


@dataclass(frozen=True, slots=True, kw_only=True)
class InvalidCall:
    """A call that must not be run: its tool was not offered, it cannot be read, or it does not match its schema."""

    name: str
    text: str
    """Its arguments as JSON or, if it cannot be read, all that the model wrote."""
    error: str
    id: str

    def __post_init__(self) -> None:
        for name, text in asdict(self).items():
            check_text(text, f"An invalid call's {name}")


def call_id(*parts: object) -> str:
    """A deterministic id of nine letters and digits, the only form that Mistral's templates accept."""
    return canonical.digest(parts)[:9]


@dataclass(frozen=True, slots=True, repr=False)
class Message:
    """What one party said. The fields from `pinned` on are its marks, which are outside equality and the hash."""

    role: str
    content: str = ""
    _: KW_ONLY
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    images: tuple[bytes, ...] = ()
    """Encoded images, which stand before the text."""
    pinned: bool = field(default=False, compare=False)
    partial: bool = field(default=False, compare=False)
    receipt: Receipt | None = field(default=None, compare=False)
    invalid_calls: tuple[InvalidCall, ...] = field(default=(), compare=False)
    thinking: str = field(default="", compare=False)
    """The thinking that led to its calls, which the model needs again in its next step. Other thinking is not kept."""
    attachments: tuple[str, ...] = field(default=(), compare=False)
    """Content blocks that a local model cannot be shown, such as a link or a hosted model's search, as JSON texts."""
    inputs: Inputs = field(default=(), compare=False)
    """What a reply's request held besides the conversation: a system prompt, examples, tools, passages."""

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise MessageError(f"The role {self.role!r} is not one of {', '.join(ROLES)}.")
        check_text(self.content, "A message's content")
        if self.tool_calls != ():
            object.__setattr__(self, "tool_calls", tuple(self.tool_calls))
            if not all(self.role == "assistant" and isinstance(call, ToolCall) for call in self.tool_calls):
                raise MessageError("tool_calls must be ToolCall values on an assistant message.")
        if self.images != ():
            object.__setattr__(self, "images", _checked_images(self.images))
        if self.thinking != "":
            check_text(self.thinking, "A message's thinking")
            if not self.tool_calls and not self.invalid_calls:
                object.__setattr__(self, "thinking", "")
        if self.role == "tool":
            check_text(self.tool_call_id, "A tool result's tool_call_id")
            # The call already names the tool, and only some frameworks repeat it.
            object.__setattr__(self, "name", None)
        elif self.tool_call_id is not None:
            raise MessageError("Only a tool result has a tool_call_id.")
        elif self.name is not None:
            check_text(self.name, "A message's name")
            object.__setattr__(self, "name", self.name or None)

    @property
    def is_plain(self) -> bool:
        """Whether a version 1 snapshot can hold it."""
        return (
            bool(self.content) and self.role != "tool" and self.name is None and not self.tool_calls and not self.images
        )

    @property
    def all_text(self) -> str:
        """Its content, and then each of its calls."""
        if not self.tool_calls:
            return self.content
        return " ".join(filter(None, [self.content, *(f"{c.name}({c.arguments_json})" for c in self.tool_calls)]))

    def to_dict(self, *, with_images: bool = True) -> dict[str, Any]:
        """The message as a snapshot holds it."""
        record: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.name is not None:
            record["name"] = self.name
        if self.tool_calls:
            record["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        if self.tool_call_id is not None:
            record["tool_call_id"] = self.tool_call_id
        if self.images and with_images:
            record["images"] = [base64.b64encode(image).decode() for image in self.images]
        return record

    def to_json(self) -> str:
        return canonical.dumps(self.to_dict())

    def marks(self) -> dict[str, Any]:
        """The marks that are set, as JSON values."""
        is_marked = self.pinned or self.partial or self.receipt or self.inputs
        if not (is_marked or self.invalid_calls or self.thinking or self.attachments):
            return {}
        marks = {
            "pinned": self.pinned,
            "partial": self.partial,
            "receipt": self.receipt and dict(self.receipt),
            "invalid_calls": [asdict(call) for call in self.invalid_calls],
            "thinking": self.thinking,
            "attachments": list(self.attachments),
            "inputs": [list(pair) for pair in self.inputs],
        }
        return {name: value for name, value in marks.items() if value}

    def __repr__(self) -> str:
        shown = {name: getattr(self, name) for name in ("name", "tool_calls", "tool_call_id", "pinned", "partial")}
        extras = "".join(f", {name}={value!r}" for name, value in shown.items() if value)
        images = f", images=<{len(self.images)}>" if self.images else ""
        return f"Message({self.role!r}, {self.content!r}{extras}{images})"


def _checked_images(images: Any) -> tuple[bytes, ...]:
    if not isinstance(images, list | tuple) or not all(isinstance(image, bytes) for image in images):
        raise MessageError("A message's images are a list of bytes. To read files, give them as images= to generate.")
    if len(images) > MAX_IMAGES:
        raise LimitError(f"A message may have at most {MAX_IMAGES} images.")
    if any(len(image) > MAX_IMAGE_BYTES for image in images):
        raise LimitError(f"An image may be at most {MAX_IMAGE_BYTES // 2**20} MiB.")
    return tuple(images)
