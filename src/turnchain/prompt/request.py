"""What an engine is asked to read, and what it sends back piece by piece."""

import datetime
from dataclasses import dataclass, field
from typing import Any

from turnchain.messages.history import History
from turnchain.messages.message import ToolCall


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """Everything that decides a prompt's tokens and the shape of its answer."""

    messages: History = field(default_factory=History)
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str = "auto"
    """One of auto, any, or name:<tool>. For a choice of none, there are no tools."""
    parallel_tool_calls: bool | None = None
    """By default, only in a format that the model was trained on. In the generic one, small models never stop."""
    schema: dict[str, Any] | None = None
    grammar: str | None = None
    images: tuple[bytes, ...] = ()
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
    def must_call(self) -> bool:
        return bool(self.tools) and self.tool_choice != "auto"


@dataclass(slots=True)
class Delta:
    """The next part of a reply."""

    text: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.text or self.thinking or self.tool_calls)
