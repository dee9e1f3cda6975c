"""How each family of models writes tool calls and thinking. One declaration serves both parsing and the grammar."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from turnchain.prompt.arguments import Gemma, Json, Syntax, Tagged

_SLOT = re.compile(r"@(name|args|id)@")
_SLOT_TEXT = {"name": r"(?P<name>[\w.-]+)", "id": r"[\w-]+"}


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    forms: tuple[str, ...]
    """One call, with the slots @name@, @args@ and @id@. The first form is the one a forced call is given."""
    openers: tuple[str, ...] = ()
    """Text that begins the calls, wherever in the reply it stands."""
    leading: tuple[str, ...] = ()
    """Text that begins the calls only at the reply's start."""
    start: str = ""
    between: str | None = ""
    """What separates parallel calls. None if the family makes one call at a time."""
    end: str = ""
    syntax: Syntax = field(default_factory=Json)

    def slots(self, form: str) -> list[str]:
        """Literal text at the even positions, slot names at the odd ones."""
        return _SLOT.split(form)

    @cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], re.Pattern[str]]]:
        """What stands before and after the arguments in each form, whatever its whitespace."""

        def pattern(text: str) -> str:
            parts = [
                _SLOT_TEXT[part] if odd % 2 else r"\s*".join(map(re.escape, re.findall(r"[{}:,\[]|[^\s{}:,\[]+", part)))
                for odd, part in enumerate(self.slots(text))
            ]
            return r"\s*".join(filter(None, parts))

        halves = ((self.start + form).split("@args@") for form in self.forms)
        return [(re.compile(rf"\s*{pattern(a)}\s*"), re.compile(rf"\s*{pattern(b)}")) for a, b in halves]

    def read_call(self, text: str, schemas: dict[str, Any]) -> tuple[str, dict[str, Any], int] | None:
        """The name, arguments and end of the whole call that `text` starts with."""
        for before, after in self._patterns:
            if head := before.match(text):
                name = head.groupdict().get("name")
                try:
                    arguments, end = self.syntax.read(text, head.end(), schemas.get(name or "", {}))
                except ValueError:
                    continue
                if isinstance(arguments, dict) and (tail := after.match(text, end)):
                    return name or tail["name"], arguments, tail.end()
        return None


HERMES = Family(
    name="hermes",
    forms=(
        '<tool_call>\n{"name": "@name@", "arguments": @args@}\n</tool_call>',
        '<tool_call>\n{"arguments": @args@, "name": "@name@"}\n</tool_call>',
    ),
    openers=("<tool_call>",),
    between="\n",
)

FAMILIES = (
    HERMES,
    Family(
        name="qwen-xml",
        forms=("<tool_call>\n<function=@name@>\n@args@</function>\n</tool_call>",),
        openers=("<tool_call>",),
        between="\n",
        syntax=Tagged(),
    ),
    Family(
        name="llama-3",
        forms=(
            '{"name": "@name@", "parameters": @args@}',
            '{"type": "function", "name": "@name@", "parameters": @args@}',
        ),
        leading=('{"name": "@name@"', '{"name":"@name@"', '{"type": "function"'),
        between=None,
    ),
    Family(
        name="mistral-list",
        forms=('{"name": "@name@", "arguments": @args@}', '{"name": "@name@", "arguments": @args@, "id": "@id@"}'),
        openers=("[TOOL_CALLS]",),
        start="[TOOL_CALLS][",
        between=", ",
        end="]",
    ),
    Family(
        name="mistral",
        forms=("[TOOL_CALLS]@name@[ARGS]@args@",),
        openers=("[TOOL_CALLS]",),
    ),
    Family(
        name="mistral-id",
        forms=("[TOOL_CALLS]@name@[CALL_ID]@id@[ARGS]@args@", "[TOOL_CALLS]@name@[ARGS]@args@"),
        openers=("[TOOL_CALLS]",),
    ),
    Family(
        name="gemma-4",
        forms=("<|tool_call>call:@name@@args@<tool_call|>",),
        openers=("<|tool_call>",),
        syntax=Gemma(),
    ),
    Family(
        name="gpt-oss",
        forms=(
            "<|channel|>commentary to=functions.@name@ <|constrain|>json<|message|>@args@",
            "<|channel|>commentary to=functions.@name@ json<|message|>@args@",
            " to=functions.@name@<|channel|>commentary json<|message|>@args@",
            " to=functions.@name@<|channel|>commentary <|constrain|>json<|message|>@args@",
        ),
        openers=("<|channel|>commentary to=",),
        leading=("to=functions.",),
        between=None,
    ),
)


@dataclass(frozen=True)
class Thinking:
    opens: str
    closes: str
    before_answer: str = ""
    """What the model writes before an answer that is text."""
    frames: tuple[str, ...] = ()
    """Markup around the parts of a reply, which is neither text nor thinking."""
    sign: str = ""
    """Text by which to know a template of this kind, where `opens` would not do."""


Stage = Literal["may think", "in thought", "past thought", "in answer"]


THINK = Thinking("<think>", "</think>")
THINKING = (
    Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        before_answer="<|channel|>final<|message|>",
        frames=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|><|start|>assistant",
        ),
    ),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<mm:think>", "</mm:think>"),
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
    Thinking("<think:opensource>", "</think:opensource>", sign="'<think{}>'"),
    Thinking("<ifm|think>", "</ifm|think>"),
    Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", frames=("[END FINAL RESPONSE]",)),
    Thinking(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        before_answer="<|open|>response<|sep|>",
        frames=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        sign="open_tag('think')",
    ),
    Thinking(
        "to=self<|message|>",
        "<|eom|><|start|>assistant",
        before_answer=" to=user<|message|>",
        frames=(" to=user<|message|>", "to=user<|message|>"),
    ),
    Thinking(
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        before_answer="<|content_text|>",
        frames=("<|content_text|>", "<|end_message|>", "<|message_model|>"),
    ),
    Thinking("<|think|>", "<|end|><|begin|>assistant", before_answer="<|content|>", frames=("<|content|>",)),
    Thinking(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        before_answer="<|START_TEXT|>",
        frames=("<|START_TEXT|>", "<|END_TEXT|>"),
        sign="<|START_TEXT|>",
    ),
    Thinking(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        before_answer="<|START_RESPONSE|>",
        frames=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    THINK,
)
