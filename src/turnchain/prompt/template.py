"""A model's chat template: makes the prompt, and knows how the reply to it is to be read and held."""

import datetime
import json
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

from turnchain.prompt import escaping, instructions
from turnchain.prompt.calls import CallChecker
from turnchain.prompt.formats.arguments import JsonObject
from turnchain.prompt.formats.format import ToolFormat
from turnchain.prompt.grammar.replies import ReplyGrammar
from turnchain.prompt.probing import Probe
from turnchain.prompt.reader import ReplyReader
from turnchain.prompt.request import Prompt
from turnchain.prompt.reshape import IMAGE, Abilities, Escape, reshape
from turnchain.prompt.sandbox import check_length, compile_template
from turnchain.prompt.thinking import THINK, Stage, Thinking, thinking_of

# Anything shaped like markup: <tag>, </tag>, <function= and [TAG].
_TAG = re.compile(r"</?[\w|｜▁:\"]+>|</?(?:function|parameter)=|\[/?[A-Z_]{3,}\]")  # noqa: RUF001
# How many of a prompt's last characters can hold thinking markup.
_ENDING = 128
_MOST_BYTES_A_CHARACTER = 4


class ChatTemplate:
    """Templates declare nothing about themselves, so a Probe finds out what this one can show."""

    def __init__(self, source: str, *, bos: str = "", eos: str = "") -> None:
        self.source = source
        self._run = compile_template(source)
        self._constants: dict[str, Any] = {"bos_token": bos, "eos_token": eos, "add_generation_prompt": True}
        self.thinking = thinking_of(source)
        self.thinks = self.thinking.opens != THINK.opens or THINK.opens in source or THINK.closes in source
        self._probe = Probe(self._render_as, self.thinking)

    @cached_property
    def _own_tools(self) -> Abilities | None:
        return self._probe.with_own_tools(nine_character_ids="[TOOL_CALLS]" in self.source)

    @property
    def native_tools(self) -> bool:
        return self._own_tools is not None

    @property
    def abilities(self) -> Abilities:
        return self._own_tools or self._probe.for_text

    @property
    def format(self) -> ToolFormat:
        return self.abilities.format

    @cached_property
    def reply_markup(self) -> str:
        """All the markup that a reply may hold."""
        return " ".join([self.format.markup, *self.thinking.markup])

    @cached_property
    def markers(self) -> frozenset[str]:
        """Markup that outside text must never turn into."""
        return frozenset(_TAG.findall(f"{self.source} {self.reply_markup} <tool_response> </tool_response>"))

    def render(self, prompt: Prompt, escape: Escape = str) -> str:
        """The prompt's text, with IMAGE where each image stands. `escape` keeps outside text from becoming markup."""
        check_length(prompt.messages.tip.weight // _MOST_BYTES_A_CHARACTER)
        answer_tool = self._answer_tool(prompt)
        shown = replace(prompt, schema=None, tools=[answer_tool]) if answer_tool else prompt
        text = self._render_as(shown, self.abilities, escape)
        if escape is not str:
            text = escaping.with_marks_restored(text)
        if prompt.images and self.abilities.image_markup:
            text = text.replace(self.abilities.image_markup, IMAGE)
        # Gemma 4 closes the model's turn after a call that came with text, and opens no other.
        ends_with_result = bool(prompt.messages) and prompt.messages[-1].role == "tool"
        if ends_with_result and self._closes_turn(text):
            text += self._probe.generation_prompt(prompt.options)
        if answer_tool and self.stage(text) == "past thought":
            # The space before the arguments is left to the model, since it shares a token with their first brace.
            text += self._thinking_for(prompt).before_answer.rstrip()
        return text + prompt.reply_start

    def _answer_tool(self, prompt: Prompt) -> dict[str, Any] | None:
        """A model that was trained on tools fills in an object best as the arguments of one."""
        if prompt.tools or prompt.schema is None or "properties" not in prompt.schema:
            return None
        takes_json = isinstance(self.format.arguments, JsonObject)
        if takes_json and self.abilities.shows_whole_schema and not self.thinking.frames:
            return instructions.as_tool(prompt.schema)
        return None

    def _thinking_for(self, prompt: Prompt) -> Thinking:
        """Where the answer is a tool's arguments, the start of that call is what stands before it."""
        if not (tool := self._answer_tool(prompt)):
            return self.thinking
        return replace(self.thinking, before_answer=self.format.before_arguments(tool["function"]["name"]))

    def _closes_turn(self, text: str) -> bool:
        return bool(self._probe.turn_end.strip()) and text.endswith(self._probe.turn_end)

    def _render_as(self, prompt: Prompt, abilities: Abilities, escape: Escape = str) -> str:
        messages, tools = reshape(prompt, abilities, escape)
        # The time of day is left at midnight: it would change the prompt on every call.
        day = datetime.datetime.fromisoformat(prompt.date)
        is_firefunction = "functools" in self.source
        variables: dict[str, Any] = {
            **self._constants,
            "strftime_now": day.strftime,
            # FireFunction's template takes the date and its tools under these two names.
            "datetime": day.strftime("%b %d %Y"),
            "functions": json.dumps(tools, indent=2, ensure_ascii=False) if tools and is_firefunction else "",
        }
        if tools:
            variables["tools"] = tools
        # A template may change the values that it is given.
        variables |= deepcopy(prompt.options)
        return self._run(**variables, messages=messages)

    def readable(self, rendered: str) -> str:
        """A rendered prompt as plain text."""
        return escaping.unmarked(rendered).replace(IMAGE, self.abilities.image_markup or "<image>")

    def stage(self, rendered: str) -> Stage:
        """Where the end of a rendered prompt leaves the model: before, inside or past its thinking."""
        thinking, ending = self.thinking, rendered[-_ENDING:].rstrip()
        if ending.endswith(thinking.opens):
            return "in thought"
        if thinking.before_answer and ending.endswith(thinking.before_answer):
            return "in answer"
        if self.thinks and not ending.endswith(thinking.closes):
            return "may think"
        return "past thought"

    def grammar(self, prompt: Prompt, rendered: str) -> ReplyGrammar:
        """The shapes that the reply may take."""
        if prompt.reply_start:
            return ReplyGrammar(prompt, self.format, THINK, "in answer", many_calls=False)
        if not self._answer_tool(prompt):
            return ReplyGrammar(prompt, self.format, self.thinking, self.stage(rendered), self._many_calls(prompt))
        thinking = self._thinking_for(prompt)
        call_is_open = rendered.endswith(thinking.before_answer.rstrip())
        stage = "in answer" if call_is_open else self.stage(rendered)
        return ReplyGrammar(prompt, self.format, thinking, stage, False, self.format.after_arguments())

    def _many_calls(self, prompt: Prompt) -> bool:
        """Whether one reply may hold several calls. Unasked, only a model that was trained on tools may."""
        if self.format.between is None or prompt.tool_choice.startswith("name:"):
            return False
        return self.native_tools if prompt.parallel_tool_calls is None else prompt.parallel_tool_calls

    def reader(self, prompt: Prompt, rendered: str, *, id_seed: str, stop: Sequence[str] = ()) -> ReplyReader:
        """Splits the reply into thinking, text and calls."""
        if prompt.reply_start:
            return ReplyReader()
        is_free = prompt.schema is None and prompt.grammar is None
        # A model that has called tools before may call them again when they are no longer offered.
        reads_calls = prompt.callable_tools or (is_free and prompt.has_calls)
        return ReplyReader(
            thinking=self._thinking_for(prompt),
            is_json=prompt.must_match_schema,
            in_thought=self.stage(rendered) == "in thought",
            format=self.format if reads_calls else None,
            calls=CallChecker(prompt.callable_tools, id_seed),
            stop=stop,
        )


class Templates:
    """A model's template, and the other one that some models have for requests with tools."""

    def __init__(self, source: str, tool_source: str | None, *, bos: str, eos: str) -> None:
        self.default = ChatTemplate(source, bos=bos, eos=eos)
        self.for_tools = ChatTemplate(tool_source, bos=bos, eos=eos) if tool_source else self.default

    def choose(self, prompt: Prompt) -> ChatTemplate:
        return self.for_tools if prompt.tools else self.default

    @property
    def markers(self) -> frozenset[str]:
        return self.default.markers | self.for_tools.markers

    @property
    def reply_markup(self) -> str:
        return f"{self.default.reply_markup} {self.for_tools.reply_markup}"

    def mention(self, text: str) -> bool:
        return text in self.markers or text in self.default.source or text in self.for_tools.source
