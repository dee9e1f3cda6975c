"""What turnchain itself tells a model: its answer's schema, what it cannot see, and tools that its template omits."""

import json
import re
from typing import Any

from turnchain.messages.blocks import IMAGE_KINDS, kind_of
from turnchain.messages.message import Message
from turnchain.prompt.formats.format import ToolFormat

NO_RESULT = "This call was not run, so it has no result."


def notes_for(message: Message, *, shows_images: bool) -> str:
    """What stands in for the parts of a message that the model cannot be shown."""
    # A hosted model's own working, such as a search, needs no note: its answer says what came of it.
    kinds = [] if message.role == "assistant" else [kind_of(json.loads(text)) for text in message.attachments]
    kinds += [] if shows_images else ["image"] * len(message.images)
    things = ("An image" if kind in IMAGE_KINDS else "An attachment" for kind in kinds)
    return "\n".join(f"[{thing} was left out here, because you cannot see it.]" for thing in things)


def for_tools(tools: list[dict[str, Any]], format: ToolFormat, *, results_as_text: bool) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = format.write([("the tool's name", {"a parameter": "its value"})])
    results = "Its result comes back inside <tool_response>. " * results_as_text
    return (
        f"You can call these tools:\n{listed}\n\nTo call a tool, reply with:\n{example}\n"
        f"{results}If you need no tool, just answer."
    )


def for_schema(schema: dict[str, Any], *, after_tools: bool) -> str:
    # Small models copy the schema's own title into a field of that name.
    written = json.dumps(_without_titles({key: schema[key] for key in schema if key != "title"}), ensure_ascii=False)
    lead = "Call tools as needed. Then answer" if after_tools else "Answer"
    return f"{lead} the user's message with JSON, using what it says, and following this JSON Schema:\n{written}"


def as_tool(schema: dict[str, Any]) -> dict[str, Any]:
    """The tool whose arguments are an answer that matches `schema`."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", str(schema.get("title") or "answer"))[:64]
    parameters = _without_titles({key: schema[key] for key in schema if key not in ("title", "description")})
    function = {"name": name, "description": schema.get("description", ""), "parameters": parameters}
    return {"type": "function", "function": function}


def _without_titles(schema: Any, name: str = "") -> Any:
    """Pydantic gives each field a title that only repeats its name."""
    if isinstance(schema, list):
        return [_without_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    repeats = schema.get("title") in (name, name.replace("_", " ").title())
    return {key: _without_titles(value, key) for key, value in schema.items() if not (repeats and key == "title")}
