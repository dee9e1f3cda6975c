"""What an engine is asked to read, and what it sends back piece by piece."""

import datetime
from dataclasses import dataclass, field
from typing import Any

from turnchain.messages.history import History
from turnchain.messages.message import InvalidCall, ToolCall


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """Everything that decides a prompt's tokens and the shape of its answer."""

    messages: History = field(default_factory=History)
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str = "auto"
    """One of auto, any, name:<tool>, or answer: the tools are shown, but the reply must match the schema.

    For a choice of none, there are no tools.
    """
    parallel_tool_calls: bool | None = None
    """By default, only in a format that the model was trained on. In the generic one, small models never stop."""
    schema: dict[str, Any] | None = None
    grammar: str | None = None
    reply_start: str = ""
    """What the model has written already, and goes on from."""
    shows_images: bool = True
    """If not, the model gets a note in place of each."""
    options: dict[str, Any] = field(default_factory=dict)
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())

    @property
    def callable_tools(self) -> dict[str, dict[str, Any]]:
        """The parameter schema of each tool that the reply may call."""
        functions = (tool["function"] for tool in self.tools)
        return {
            function["name"]: function["parameters"]
            for function in functions
            if self.tool_choice in ("auto", "any", f"name:{function['name']}")
        }

    @property
    def images(self) -> tuple[bytes, ...]:
        if not self.shows_images or self.messages.tip.version < 3:
            return ()
        return tuple(image for message in self.messages for image in message.images)

    @property
    def may_call(self) -> bool:
        """Whether the model decides by itself."""
        return bool(self.tools) and self.tool_choice == "auto"

    @property
    def must_call(self) -> bool:
        return bool(self.tools) and self.tool_choice not in ("auto", "answer")

    @property
    def must_match_schema(self) -> bool:
        return self.schema is not None and not self.callable_tools

    @property
    def has_calls(self) -> bool:
        return any(message.tool_calls or message.role == "tool" for message in reversed(self.messages))


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token, and the natural logarithm of the probability that the model gave it, before any sampling or grammar."""

    token: str
    bytes: bytes
    """Exact, also where the token is only a part of a character."""
    logprob: float
    top: tuple[Logprob, ...] = ()
    """The likeliest tokens at this place, best first."""


@dataclass(slots=True)
class Delta:
    """The next part of a reply."""

    text: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    invalid_calls: tuple[InvalidCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    escaped_calls: int = 0
    """How many of the calls were written with a \\u escape."""

    def __bool__(self) -> bool:
        return bool(self.text or self.thinking or self.tool_calls or self.invalid_calls or self.logprobs)

    def __add__(self, other: Delta) -> Delta:
        return Delta(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))
