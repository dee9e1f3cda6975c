"""Names for the kinds of value that the public functions take, for editors and type checkers."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypedDict

from turnchain.messages.message import InvalidCall, Message, ToolCall
from turnchain.messages.receipt import Receipt


class HoldsHistory(Protocol):
    """A Window, a Reply, or the output of a step."""

    def to_history(self) -> Any: ...


class PromptValue(Protocol):
    """The output of a LangChain prompt template."""

    def to_messages(self) -> Any: ...


class FrameworkMessage(Protocol):
    """A message of LangChain's or LlamaIndex's."""

    @property
    def additional_kwargs(self) -> Any: ...


class OpenAIMessage(Protocol):
    """A message from OpenAI's client library."""

    @property
    def role(self) -> Any: ...

    @property
    def tool_calls(self) -> Any: ...


class MessageFields(TypedDict, total=False):
    """What a Message may have besides its role and its text."""

    name: str | None
    tool_calls: tuple[ToolCall, ...]
    tool_call_id: str | None
    images: tuple[bytes, ...]
    pinned: bool
    partial: bool
    receipt: Receipt | None
    invalid_calls: tuple[InvalidCall, ...]
    thinking: str


type MessageLike = str | Message | tuple[str, Any] | Mapping[str, Any] | FrameworkMessage | OpenAIMessage
"""One message: a user's text, a Message, a (role, text) pair, an OpenAI dict, or a framework's message."""
type Messages = MessageLike | HoldsHistory | PromptValue | Iterable[Messages] | None
"""A message, a History, a Window, a Reply, a prompt's output, or a list of any of these."""
type Schema = Mapping[str, Any] | type
"""A JSON Schema, or a Pydantic class."""
type Tool = Mapping[str, Any] | type
"""A tool in OpenAI's or Anthropic's shape, or a Pydantic class."""
