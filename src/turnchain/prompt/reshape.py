"""Rewrites a conversation into a shape that one template shows in full."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from turnchain.messages.message import Message, call_id
from turnchain.prompt.families import HERMES
from turnchain.prompt.request import Prompt

Record = dict[str, Any]
IMAGE = "\ud801"
"""Stands for an image in rendered text. No message can hold a lone surrogate, so no message can forge it."""

_NINE = re.compile("[a-zA-Z0-9]{9}")
_GENERIC_TOOLS = """You can call these tools:
{tools}

To call a tool, reply with:
<tool_call>
{"name": "the tool's name", "arguments": {"a parameter": "its value"}}
</tool_call>
Its result comes back inside <tool_response>. If you need no tool, just answer."""


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a template can show. Each default is what an obliging one does."""

    typed_content: bool = False
    thinking_field: bool = False
    """Whether each reply must say what its thinking was."""
    tools: bool = True
    nine_character_ids: bool = False
    parallel_calls: bool = True
    text_with_call: bool = True
    text_before_call: bool = True
    system: bool = True
    system_before_others: bool = True
    """Whether the system text survives when the last message is not the user's."""
    later_system: bool = True
    any_order: bool = True
    empty_reply: bool = True
    user_after_result: bool = True


def reshape(prompt: Prompt, can: Abilities, escape: Callable[[str], str]) -> tuple[list[Record], list[Record]]:
    """The messages and tools to hand to the template, with all outside text passed through `escape`."""
    records = _records(prompt, can, escape)
    tools = _escaped(prompt.tools, escape)
    if not can.tools:
        records, tools = _tools_as_text(records, tools), []
    elif any("tool_calls" in record for record in records):
        records = _simplify_calls(records, can)
    records = _alternate(_place_system(records, can), can)
    if not can.empty_reply:
        records = [{**r, "content": " "} if r == {"role": "assistant", "content": ""} else r for r in records]
    if can.thinking_field:
        records = [
            {**record, "reasoning_content": ""} if record["role"] == "assistant" else record for record in records
        ]
    if can.typed_content:
        records = [{**record, "content": [{"type": "text", "text": record["content"]}]} for record in records]
    return records, tools


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {escape(key): _escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _records(prompt: Prompt, can: Abilities, escape: Callable[[str], str]) -> list[Record]:
    def identifier(text: str) -> str:
        return call_id(text) if can.nine_character_ids and not _NINE.fullmatch(text) else escape(text)

    def record(message: Message) -> Record:
        fields: Record = {"role": message.role, "content": escape(message.content)}
        if message.name:
            fields["name"] = escape(message.name)
        if message.tool_calls:
            fields["tool_calls"] = [
                {
                    "id": identifier(call.id),
                    "type": "function",
                    "function": {"name": escape(call.name), "arguments": _escaped(call.arguments, escape)},
                }
                for call in message.tool_calls
            ]
            tool_names.update((call.id, escape(call.name)) for call in message.tool_calls)
        if message.tool_call_id is not None:
            fields |= {"tool_call_id": identifier(message.tool_call_id), "name": tool_names.get(message.tool_call_id)}
        return fields

    tool_names: dict[str, str] = {}
    records = [record(message) for message in prompt.messages]
    # A result whose call was cut away is refused or skipped by many templates.
    for index, stray in enumerate(records):
        if stray["role"] == "tool" and not stray["name"]:
            records[index] = {"role": "user", "content": f"A tool's result:\n{stray['content']}"}
    if prompt.images:
        if not prompt.messages.tip.last_user:
            records.append({"role": "user", "content": ""})
        question = records[prompt.messages.tip.last_user - 1]
        question["content"] = IMAGE * len(prompt.images) + question["content"]
    return records


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _tools_as_text(records: list[Record], tools: list[Record]) -> list[Record]:
    """The generic format, for templates that ignore tools or write calls in a way that no family declares."""
    rewritten: list[Record] = []
    for index, record in enumerate(records):
        if record["role"] == "tool":
            result = {"role": "user", "content": f"<tool_response>\n{record['content']}\n</tool_response>"}
            if records[index - 1]["role"] == "tool":
                result["content"] = rewritten.pop()["content"] + "\n" + result["content"]
            record = result
        elif "tool_calls" in record:
            calls = "\n".join(
                HERMES.forms[0]
                .replace("@name@", call["function"]["name"])
                .replace("@args@", json.dumps(call["function"]["arguments"], ensure_ascii=False))
                for call in record["tool_calls"]
            )
            record = {"role": "assistant", "content": _joined(record["content"], calls)}
        rewritten.append(record)
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        system = rewritten.pop(0)["content"] if rewritten and rewritten[0]["role"] == "system" else ""
        rewritten.insert(0, {"role": "system", "content": _joined(system, _GENERIC_TOOLS.replace("{tools}", listed))})
    return rewritten


def _simplify_calls(records: list[Record], can: Abilities) -> list[Record]:
    simple: list[Record] = []
    waiting: dict[str, Record] = {}
    aside = ""
    for record in records:
        if record["role"] == "tool":
            if call := waiting.pop(record["tool_call_id"], None):
                simple.append(call)
            record, aside = {**record, "content": _joined(aside, record["content"])}, ""
        else:
            simple += waiting.values()
            waiting = {}
        if "tool_calls" not in record:
            simple.append(record)
            continue
        if record["content"] and not can.text_with_call:
            if can.text_before_call:
                simple.append({"role": "assistant", "content": record["content"]})
            else:
                aside = f"(Before this call you said: {record['content']})"
            record = {**record, "content": ""}
        if not can.parallel_calls:
            first, *others = record["tool_calls"]
            record = {**record, "tool_calls": [first]}
            waiting = {call["id"]: {"role": "assistant", "content": "", "tool_calls": [call]} for call in others}
        simple.append(record)
    return [*simple, *waiting.values()]


def _place_system(records: list[Record], can: Abilities) -> list[Record]:
    shown = can.system and (can.system_before_others or not records or records[-1]["role"] == "user")
    if shown and can.later_system:
        return records
    opening = next((index for index, record in enumerate(records) if record["role"] != "system"), len(records))
    rest = [{**record, "role": "user"} if record["role"] == "system" else record for record in records[opening:]]
    if not opening:
        return rest
    system = _joined(*(record["content"] for record in records[:opening]))
    if shown:
        return [{"role": "system", "content": system}, *rest]
    question = rest.pop(0)["content"] if rest and rest[0]["role"] == "user" else ""
    return [{"role": "user", "content": _joined(system, question)}, *rest]


def _alternate(records: list[Record], can: Abilities) -> list[Record]:
    if not any(record["role"] == "user" for record in records):
        opening = sum(record["role"] == "system" for record in records[:1])
        records = [*records[:opening], {"role": "user", "content": ""}, *records[opening:]]
    if can.any_order and can.user_after_result:
        return records
    ordered: list[Record] = []
    for record in records:
        role, previous = record["role"], ordered[-1]["role"] if ordered else "system"
        if not can.any_order and role == previous and role in ("user", "assistant") and "tool_calls" not in ordered[-1]:
            if "tool_calls" not in record or can.text_with_call:
                record = {**record, "content": _joined(ordered.pop()["content"], record["content"])}
        elif not can.any_order and role == "assistant" and previous == "system":
            ordered.append({"role": "user", "content": ""})
        elif not can.user_after_result and role == "user" and previous == "tool":
            ordered.append({"role": "assistant", "content": ""})
        ordered.append(record)
    return ordered
