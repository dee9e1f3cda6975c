"""Rewrites a conversation into a shape that one template shows in full."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from turnchain.errors import LimitError, MessageError
from turnchain.messages.message import InvalidCall, Message, ToolCall, call_id
from turnchain.prompt import escaping, instructions
from turnchain.prompt.formats.declared import GENERIC
from turnchain.prompt.formats.format import ToolFormat
from turnchain.prompt.request import Prompt

Record = dict[str, Any]
Escape = Callable[[str], str]
IMAGE = "\ud801"
"""Stands for an image in rendered text. No message can hold a lone surrogate, so no message can forge it."""
THINKING_BLOCK = "block"

_NINE = re.compile("[a-zA-Z0-9]{9}")


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a template can show, and how it wants it. Each default is what an obliging one does."""

    typed_content: bool = False
    image_markup: str | None = None
    """What it writes for an image block. None if it takes no such block."""
    system: bool = True
    system_before_others: bool = True
    """Whether the system text survives when the last message is not the user's."""
    later_system: bool = True
    any_order: bool = True
    empty_reply: bool = True

    thinking_key: str | None = "reasoning_content"
    """The field that it reads a call's thinking from, or THINKING_BLOCK for a block of the content."""
    thinking_required: bool = False
    """Whether each reply must say what its thinking was."""

    format: ToolFormat = GENERIC
    """For whatever turnchain writes as text, because the template does not."""
    describes_tools: bool = True
    shows_whole_schema: bool = False
    """Whether a tool's parameters are printed in full, and not summed up in a notation of the template's."""
    writes_calls: bool = True
    shows_results: bool = True
    arguments_as_text: bool = False
    nine_character_ids: bool = False
    parallel_calls: bool = True
    text_with_call: bool = True
    text_before_call: bool = True
    user_after_result: bool = True
    unanswered_call: bool = True


def reshape(prompt: Prompt, can: Abilities, escape: Escape) -> tuple[list[Record], list[Record]]:
    """The messages and tools to hand to the template, with all outside text passed through `escape`."""
    records = _records(prompt, can, escape)
    tools = _escaped(prompt.tools, escape)
    if not can.writes_calls:
        records = [_calls_as_text(record, can.format) for record in records]
    elif any("tool_calls" in record for record in records):
        records = _simplify_calls(records if can.unanswered_call else _with_all_results(records), can)
    if not can.shows_results:
        records = _results_as_text(records)
    if tools and not can.describes_tools:
        described = instructions.for_tools(tools, can.format, results_as_text=not can.shows_results)
        records, tools = _instructed(records, described), []
    if prompt.schema is not None and not prompt.must_call:
        schema = _escaped(prompt.schema, escape)
        records = _instructed(records, instructions.for_schema(schema, after_tools=bool(prompt.tools)))
    return [_in_fields(record, can) for record in _alternate(_place_system(records, can), can)], tools


def _escaped(value: Any, escape: Escape) -> Any:
    if isinstance(value, dict):
        return {escape(key): _escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _records(prompt: Prompt, can: Abilities, escape: Escape) -> list[Record]:
    def identifier(text: str) -> str:
        return call_id(text) if can.nine_character_ids and not _NINE.fullmatch(text) else escape(text)

    def record(message: Message) -> Record:
        fields: Record = {"role": message.role, "content": escape(message.content)}
        if message.role == "system":
            fields["content"] = escaping.with_switches(fields["content"])
        if message.images or message.attachments:
            notes = instructions.notes_for(message, shows_images=prompt.shows_images)
            fields["content"] = IMAGE * (len(message.images) * prompt.shows_images) + _joined(notes, fields["content"])
        if message.name:
            fields["name"] = escape(message.name)
        # An invalid call is shown only beside a result that tells the model what was wrong with it.
        if calls := [*message.tool_calls, *(_as_call(call) for call in message.invalid_calls if call.id in answered)]:
            fields["tool_calls"] = [
                {
                    "id": identifier(call.id),
                    "type": "function",
                    "function": {"name": escape(call.name), "arguments": _escaped(call.arguments, escape)},
                }
                for call in calls
            ]
            tool_names.update((call.id, escape(call.name)) for call in calls)
            if message.thinking and can.thinking_key:
                fields["thinking"] = escape(message.thinking)
        if message.tool_call_id is not None:
            fields |= {"tool_call_id": identifier(message.tool_call_id), "name": tool_names.get(message.tool_call_id)}
        return fields

    messages = list(prompt.messages)
    answered = {message.tool_call_id for message in messages}
    tool_names: dict[str, str] = {}
    records = [record(message) for message in messages]
    # A result whose call was cut away is refused or skipped by many templates.
    for index, stray in enumerate(records):
        if stray["role"] == "tool" and not stray["name"]:
            records[index] = {"role": "user", "content": f"A tool's result:\n{stray['content']}"}
    return records


def _as_call(invalid: InvalidCall) -> ToolCall:
    try:
        return ToolCall(invalid.name or "unknown", invalid.text, invalid.id)
    except MessageError, LimitError:
        return ToolCall(invalid.name or "unknown", {}, invalid.id)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _instructed(records: list[Record], instruction: str) -> list[Record]:
    """`records` with `instruction` at the end of the system text."""
    if records and records[0]["role"] == "system":
        return [{"role": "system", "content": _joined(records[0]["content"], instruction)}, *records[1:]]
    return [{"role": "system", "content": instruction}, *records]


def _calls_as_text(record: Record, format: ToolFormat) -> Record:
    if "tool_calls" not in record:
        return record
    calls = format.write((call["function"]["name"], call["function"]["arguments"]) for call in record["tool_calls"])
    return {"role": "assistant", "content": _joined(record["content"], calls)}


def _results_as_text(records: list[Record]) -> list[Record]:
    rewritten: list[Record] = []
    for index, record in enumerate(records):
        if record["role"] == "tool":
            text = f"<tool_response>\n{record['content']}\n</tool_response>"
            if records[index - 1]["role"] == "tool":
                text = f"{rewritten.pop()['content']}\n{text}"
            record = {"role": "user", "content": text}
        rewritten.append(record)
    return rewritten


def _with_all_results(records: list[Record]) -> list[Record]:
    """Strict templates refuse a conversation that goes on after a call with no result."""
    complete: list[Record] = []
    unanswered: dict[str, str] = {}
    for record in records:
        if record["role"] == "tool":
            unanswered.pop(record["tool_call_id"], None)
        else:
            complete += [
                {"role": "tool", "content": instructions.NO_RESULT, "tool_call_id": id, "name": name}
                for id, name in unanswered.items()
            ]
            unanswered = {call["id"]: call["function"]["name"] for call in record.get("tool_calls", ())}
        complete.append(record)
    return complete


def _in_fields(record: Record, can: Abilities) -> Record:
    """`record` with its thinking, arguments and content where this template looks for them."""
    record = dict(record)
    thinking, text = record.pop("thinking", ""), record["content"]
    if not can.empty_reply and record == {"role": "assistant", "content": ""}:
        record["content"] = text = " "
    if can.arguments_as_text and "tool_calls" in record:
        record["tool_calls"] = [_with_text_arguments(call) for call in record["tool_calls"]]
    blocks: list[Record] = []
    if thinking and can.thinking_key == THINKING_BLOCK:
        blocks.append({"type": "thinking", "thinking": thinking})
    elif thinking or (can.thinking_required and record["role"] == "assistant"):
        record[can.thinking_key or "reasoning_content"] = thinking
    if can.image_markup is not None and IMAGE in text and record["role"] == "user":
        *befores, text = text.split(IMAGE)
        for before in befores:
            blocks += [{"type": "text", "text": before}, {"type": "image"}] if before else [{"type": "image"}]
    if blocks or can.typed_content:
        record["content"] = [*blocks, {"type": "text", "text": text}]
    return record


def _with_text_arguments(call: Record) -> Record:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}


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
