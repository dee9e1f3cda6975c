"""A model's chat template, and what it turns out to be able to show."""

import datetime
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from turnchain.errors import TemplateError, TemplateTimeoutError
from turnchain.messages.history import History
from turnchain.messages.message import Message, ToolCall
from turnchain.prompt.families import FAMILIES, HERMES, THINK, THINKING, Family, Stage, Thinking
from turnchain.prompt.reader import ReplyReader
from turnchain.prompt.request import Prompt
from turnchain.prompt.reshape import Abilities, reshape
from turnchain.prompt.sandbox import check_length, compile_template

_TAG = re.compile(r"</?[\w|｜▁:\"]+>|</?(?:function|parameter)=|\[/?[A-Z_]{3,}\]")  # noqa: RUF001
_ARGUMENTS = {"probe_key": "probe value"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "probe_about", "parameters": _PARAMETERS},
}


class ChatTemplate:
    """Templates declare nothing about themselves, so each ability is found by rendering a small conversation."""

    def __init__(self, source: str, *, bos: str = "", eos: str = "") -> None:
        self.source = source
        self._render = compile_template(source)
        self._constants: dict[str, Any] = {"bos_token": bos, "eos_token": eos, "add_generation_prompt": True}
        self.thinking: Thinking = next((kind for kind in THINKING if (kind.sign or kind.opens) in source), THINK)
        self.thinks = self.thinking is not THINK or THINK.opens in source or self.thinking.closes in source

    def render(self, prompt: Prompt, escape: Callable[[str], str] = str, can: Abilities | None = None) -> str:
        check_length(prompt.messages.tip.weight // 4)
        messages, tools = reshape(prompt, can or self.abilities, escape)
        day = datetime.datetime.fromisoformat(prompt.date)
        variables: dict[str, Any] = {"tools": tools} if tools else {}
        # FireFunction's template fails without these two.
        variables |= {"functions": "", "datetime": day.strftime("%b %d %Y")}
        # The time of day is left at midnight: it would change the prompt on every call.
        variables |= {**self._constants, "strftime_now": day.strftime, **prompt.options, "messages": messages}
        return self._render(**variables)

    def stage(self, rendered: str) -> Stage:
        """How far the prompt itself has taken the reply."""
        thinking, ending = self.thinking, rendered[-128:].rstrip()
        if ending.endswith(thinking.opens):
            return "in thought"
        if thinking.before_answer and ending.endswith(thinking.before_answer):
            return "in answer"
        return "may think" if self.thinks and not ending.endswith(thinking.closes) else "past thought"

    @cached_property
    def markers(self) -> frozenset[str]:
        """Markup that outside text must never turn into."""
        return frozenset(_TAG.findall(f"{self.source} {self.reply_markup} <tool_response> </tool_response>"))

    @cached_property
    def reply_markup(self) -> str:
        """All the markup that a reply may hold."""
        family, thinking = self.family, self.thinking
        quote = getattr(family.syntax, "QUOTE", "")
        return " ".join([family.start, *family.forms, quote, thinking.opens, thinking.closes, *thinking.frames])

    @property
    def family(self) -> Family:
        return self._native_family or HERMES

    @cached_property
    def abilities(self) -> Abilities:
        return self.abilities_with(tools=self._native_family is not None)

    def abilities_with(self, *, tools: bool) -> Abilities:
        """The abilities when tool calls go through the template's own markup, or else as generic text."""
        can = replace(self._text_abilities, tools=tools, nine_character_ids="[TOOL_CALLS]" in self.source)
        if tools:
            can = replace(can, parallel_calls=self._shows("U2TT", can), user_after_result=self._shows("U1TU", can))
            can = replace(can, text_with_call=self._shows("UCT", can) and self._shows("UCTAU", can))
            can = replace(can, text_before_call=self._shows("UA1TAU", can))
        return can

    @cached_property
    def _text_abilities(self) -> Abilities:
        ways = (Abilities(), Abilities(typed_content=True), Abilities(thinking_field=True))
        if not (can := next((way for way in ways if self._shows("UAU", way)), None)):
            self.render(self._probe("UAU"), can=Abilities())
            raise TemplateError("This template leaves out messages, so it is not for chat. Pass one as chat_template=.")
        can = replace(can, system=self._shows("SUAU", can), any_order=self._shows("AUUAAU", can))
        return replace(
            can,
            empty_reply=self._shows("UEU", can),
            system_before_others=self._shows("SUA", can),
            later_system=self._shows("SSUAU", can) and self._shows("SUASU", can),
        )

    @cached_property
    def _native_family(self) -> Family | None:
        """The family that reads back the call which this template writes."""
        can = replace(self._text_abilities, nine_character_ids=True)
        if not self._shows("U1T", can) or "probe_about" not in (text := self.render(self._probe("U1T"), can=can)):
            return None
        reply = text[text.index("probe_0_") :]
        for family in FAMILIES:
            starts = [*family.openers, *(opener.replace("@name@", "probe_tool") for opener in family.leading)]
            for start in (found.start() for opener in starts for found in re.finditer(re.escape(opener), reply)):
                reader = ReplyReader(family=family, tools={"probe_tool": _PARAMETERS})
                if [call.arguments for call in reader.feed(reply[start:]).tool_calls][:1] == [_ARGUMENTS]:
                    return family
        return None

    def _shows(self, shape: str, can: Abilities) -> bool:
        prompt = self._probe(shape)
        try:
            text = self.render(prompt, can=can)
        except TemplateTimeoutError:
            raise
        except TemplateError:
            return False
        calls = sum(len(message.tool_calls) for message in prompt.messages)
        # A template that wants typed content prints a plain list as Python would, and the other way round.
        return (
            all(m.content in text for m in prompt.messages)
            and text.count("probe value") >= calls
            and "'text'" not in text
        )

    @staticmethod
    def _probe(shape: str) -> Prompt:
        """S, U, A and T are roles; E is an empty reply; 1 and 2 are that many calls, and C is a call with text."""
        messages: list[Message] = []
        unanswered: list[ToolCall] = []
        for index, letter in enumerate(shape):
            text = f"probe_{index}_"
            if letter == "T":
                messages.append(Message("tool", text, tool_call_id=unanswered.pop(0).id))
            elif letter == "E":
                messages.append(Message("assistant"))
            elif letter in "12C":
                unanswered = [
                    ToolCall("probe_tool", _ARGUMENTS, f"probe{index}00{n}") for n in range(1 + (letter == "2"))
                ]
                messages.append(Message("assistant", text * (letter == "C"), tool_calls=tuple(unanswered)))
            else:
                messages.append(Message({"S": "system", "U": "user", "A": "assistant"}[letter], text))
        return Prompt(messages=History.raw(messages), tools=[_TOOL] if "T" in shape else [])
