"""What a template cannot show: the formats of templates that write no calls, and what models write beyond theirs."""

import re
from dataclasses import replace

from turnchain.prompt.formats.arguments import Keywords
from turnchain.prompt.formats.format import ToolFormat

_NAME_THEN_ARGUMENTS = re.compile(r'("\w+": ?"@name@")(,\s*)("\w+": ?@args@)')
_ID = re.compile(r',\s*"id": ?"@id@"|\[CALL_ID\]@id@')
_NAMED_OBJECT = '{"name": "@name@", "arguments": @args@}'


def as_models_write(shown: ToolFormat) -> ToolFormat:
    """The template's format, with the departures from it that llama.cpp's parsers have found models to make."""
    (form,) = shown.forms
    forms, strays = [form, _ID.sub("", form)], []
    if shown.start and form.strip() == _NAMED_OBJECT:
        # Apriel's template shows a call's id only in earlier turns.
        forms.append(form.replace("@args@", '@args@, "id": "@id@"'))
    if form.startswith('{"name": "@name@", "parameters"') and not shown.start:
        # Llama 3
        forms.append(form.replace("{", '{"type": "function", ', 1))
        forms += [f"<|python_tag|>{one}" for one in forms]
    else:
        forms += [_NAME_THEN_ARGUMENTS.sub(r"\3\2\1", one) for one in forms if one.count("@name@") == 1]
    if found := re.fullmatch(r"\s*<[\w:]+>\s*(<function=.*</function>)\s*(</[\w:]+>)\s*", form, re.S):
        # Qwen3-Coder leaves out the outer opening tag, and may still write the closing one.
        forms, strays = [*forms, found[1]], [found[2]]
    if "<|channel|>commentary" in form:
        forms += _harmony_forms()
    return replace(shown, forms=tuple(dict.fromkeys(forms)), strays=tuple(strays))


def _harmony_forms() -> list[str]:
    """gpt-oss names the tool before or after the channel, on either channel, with or without a type."""
    recipient = " to=functions.@name@"
    channels = ("<|channel|>commentary", "<|channel|>analysis")
    headers = [header for channel in channels for header in (channel + recipient, recipient + channel)]
    types = (" <|constrain|>json", "<|constrain|>json", " json", " code", "")
    return [f"{header}{kind}<|message|>@args@" for header in headers for kind in types]


GENERIC = as_models_write(ToolFormat(forms=(f"<tool_call>\n{_NAMED_OBJECT}\n</tool_call>",)))
"""For a model that has no format of its own."""

_BY_TOOL_PROMPT = {
    "<tool_call>": GENERIC,
    "<|tool_call|>": as_models_write(ToolFormat(forms=(_NAMED_OBJECT,), start="<|tool_call|>[", between=", ", end="]")),
    "List of tools: ": ToolFormat(
        forms=("@name@(@args@)",),
        arguments=Keywords(),
        start="<|tool_call_start|>[",
        between=", ",
        end="]<|tool_call_end|>",
    ),
}


def announced_by(tool_prompt: str) -> ToolFormat | None:
    """The format of a template that describes tools and writes no call: SmolLM3, Granite 3.3 and LFM2."""
    return next((found for sign, found in _BY_TOOL_PROMPT.items() if sign in tool_prompt), None)
