"""ShareGPT: turns of "from" and "value", with the tool roles that LLaMA-Factory and Hermes data sets add."""

import re
from collections.abc import Mapping
from typing import Any

from turnchain.errors import SnapshotError
from turnchain.messages import canonical
from turnchain.messages.readers.calls import decoded, mended
from turnchain.messages.readers.requests import list_in, system_of

_CALL_ROLES = ("function_call",)
_RESULT_ROLES = ("observation", "function_response", "tool", "function")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_TAGGED_RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)


def matches(conversation: Mapping[str, Any]) -> bool:
    turns = list_in(conversation) or []
    return bool(turns) and all(map(is_turn, turns))


def is_turn(item: Any) -> bool:
    return isinstance(item, dict) and "from" in item and "value" in item


def read(conversation: Mapping[str, Any]) -> list[Any]:
    messages: list[Any] = []
    for index, turn in enumerate(list_in(conversation) or ()):
        speaker, value = turn["from"], turn["value"]
        if speaker in _CALL_ROLES:
            messages.append({"role": "assistant", "content": "", "tool_calls": _calls(value, index)})
        elif speaker in _RESULT_ROLES:
            if messages and messages[-1].get("from") == "gpt":
                messages[-1] = _with_tagged_calls(messages[-1]["value"], index - 1)
            count = len(messages[-1].get("tool_calls", ())) if messages else 0
            messages += ({"role": "tool", "content": result} for result in _results(value, count))
        else:
            messages.append(turn)
    return [*system_of(conversation), *mended(messages)]


def _calls(value: Any, index: int) -> list[Any]:
    calls = decoded(value)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise SnapshotError(f"Message {index} is a function call, but not a JSON object with a name.")
    return calls


def _with_tagged_calls(text: str, index: int) -> dict[str, Any]:
    """Tags count as calls only when a result follows. Anywhere else they are what the model said."""
    calls = [call for tagged in _TAGGED_CALL.findall(text) for call in _calls(tagged, index)]
    return {"role": "assistant", "content": _TAGGED_CALL.sub("", text).strip(), "tool_calls": calls}


def _results(value: Any, calls: int) -> list[Any]:
    """One turn may answer several calls, with tags or with a list."""
    if isinstance(value, str) and value.strip() and not _TAGGED_RESULT.sub("", value).strip():
        return [result.strip() for result in _TAGGED_RESULT.findall(value)]
    if calls > 1 and isinstance(results := decoded(value), list) and len(results) == calls:
        return [result if isinstance(result, str) else canonical.dumps(result) for result in results]
    return [value]
