"""Templates declare nothing about themselves, so each ability is found by rendering a small conversation."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from turnchain.errors import TemplateError, TemplateTimeoutError
from turnchain.messages.history import History
from turnchain.messages.message import Message, ToolCall
from turnchain.prompt.formats import declared, discovery, markup
from turnchain.prompt.formats.arguments import JsonObject
from turnchain.prompt.formats.format import ToolFormat
from turnchain.prompt.request import Prompt
from turnchain.prompt.reshape import THINKING_BLOCK, Abilities
from turnchain.prompt.thinking import Thinking

Render = Callable[[Prompt, Abilities], str]

_QUESTION, _ANSWER, _ABOUT, _MUSING, _VALUE = "probe_question", "probe_answer", "probe_about", "probe_musing", "probe v"
_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in ("probe_a", "probe_b")}
_DEEP = "probe_deep"
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "$defs": {"Part": {"description": _DEEP}}}
_FUNCTION = {"name": discovery.NAME, "description": _ABOUT, "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan", THINKING_BLOCK)
_NO_GENERATION_PROMPT = {"add_generation_prompt": False}

# The conversations that are tried. "call" and "calls" are replies with one call and with two.
_CHAT = "user assistant user"
_TOOL_STEP = "user call result"
_TEXT_ABILITIES = {
    "system": ["system user assistant user"],
    "any_order": ["assistant user user assistant assistant user"],
}
_FURTHER_TEXT_ABILITIES = {
    "empty_reply": ["user silence user"],
    "system_before_others": ["system user assistant"],
    "later_system": ["system system user assistant user", "system user assistant system user"],
}
_CALL_ABILITIES = [
    {"parallel_calls": ["user calls result result"], "user_after_result": ["user call result user"]},
    {"text_with_call": ["user text+call result", "user text+call result assistant user"]},
    {"text_before_call": ["user assistant call result assistant user"]},
    {"unanswered_call": ["user call user", "user calls result user"]},
]


class Probe:
    def __init__(self, render: Render, thinking: Thinking) -> None:
        self._render, self._thinking = render, thinking

    @cached_property
    def for_text(self) -> Abilities:
        """With tools, calls and results all written as text, in the generic format."""
        plain = Abilities(describes_tools=False, writes_calls=False, shows_results=False, thinking_key=None)
        ways = (plain, replace(plain, typed_content=True), replace(plain, thinking_required=True))
        if not (can := next((way for way in ways if self._shows(_CHAT, way)), None)):
            self._render(_conversation(_CHAT), plain)
            raise TemplateError("This template leaves out messages, so it is not for chat. Pass one as chat_template=.")
        can = self._tried(self._tried(can, _TEXT_ABILITIES), _FURTHER_TEXT_ABILITIES)
        return replace(can, image_markup=self._image_markup(can))

    def with_own_tools(self, *, nine_character_ids: bool) -> Abilities | None:
        """With tools in the format that the model was trained on. None if the template shows no such format."""
        own = replace(self.for_text, describes_tools=True, writes_calls=True, shows_results=True)
        own = replace(own, nine_character_ids=nine_character_ids)
        tool_prompt = self._text(Prompt(messages=History(_QUESTION), tools=_TOOLS), own)
        own = replace(own, shows_whole_schema=_DEEP in tool_prompt)
        ways = (own, replace(own, arguments_as_text=True))
        if not (can := next((way for way in ways if self._shows(_TOOL_STEP, way)), None)):
            if _ABOUT not in tool_prompt or not (format := declared.announced_by(tool_prompt)):
                return None
            can = replace(own, format=format, writes_calls=False)
            return replace(can, shows_results=self._shows(_TOOL_STEP, can))

        can = replace(can, thinking_key=next((key for key in _THINKING_KEYS if self._shows_thinking(can, key)), None))
        for abilities in _CALL_ABILITIES:
            can = self._tried(can, abilities)
        format = self._format(can)
        if format is None or not (_ABOUT in tool_prompt or isinstance(format.arguments, JsonObject)):
            return None
        return replace(can, format=format, describes_tools=_ABOUT in tool_prompt)

    @cached_property
    def turn_end(self) -> str:
        """What closes a reply."""
        return self._reply_text(Message("assistant", _ANSWER), self.for_text, []).partition(_ANSWER)[2]

    def generation_prompt(self, options: dict[str, Any]) -> str:
        """What opens a reply under these template options."""
        asked, bare = (
            self._text(Prompt(messages=History(_QUESTION), options=options | more), self.for_text)
            for more in ({}, _NO_GENERATION_PROMPT)
        )
        return asked.removeprefix(bare) if bare and asked.startswith(bare) else ""

    def _shows_thinking(self, can: Abilities, key: str) -> bool:
        prompt = replace(_conversation(_TOOL_STEP), options={"enable_thinking": True})
        # A template that knows no blocks may print them, as Python would.
        wanted = self._thinking.opens + _MUSING if key == THINKING_BLOCK else _MUSING
        return wanted in self._text(prompt, replace(can, thinking_key=key))

    def _format(self, can: Abilities) -> ToolFormat | None:
        asked = self._text(Prompt(messages=History(_QUESTION), tools=_TOOLS), can).rpartition(_QUESTION)[2]
        answered = self._reply_text(Message("assistant", _ANSWER), can, _TOOLS)
        before_answer, _, after_answer = answered.partition(_ANSWER)
        prompt_end = self._without_thinking_markup(asked, str.removesuffix, str.rstrip)

        between_turns = self._text(_conversation(_CHAT), can).partition("probe_1_")[2].partition("probe_2_")[0]

        def write(arguments: dict[str, Any], count: int) -> str:
            calls = tuple(ToolCall(discovery.NAME, arguments, f"{discovery.ID}0{n}") for n in range(count))
            text = self._reply_text(Message("assistant", tool_calls=calls), can, _TOOLS)
            text = text.removeprefix(
                prompt_end if text.startswith(prompt_end) else markup.common_start(text, before_answer)
            )
            return _without_turn_end(self._without_thinking_markup(text, str.removeprefix, str.lstrip), after_answer)

        ordinary = " ".join([asked, answered, *self._thinking.markup])
        format = discovery.discover(write, parallel=can.parallel_calls, ordinary=ordinary)
        if format is None:
            return None
        # Some templates end a turn with calls otherwise than a last turn with text, or even twice.
        stops = set(markup.MARKER.findall(between_turns)) - set(markup.pieces(format.forms[0]))
        return replace(format, end="".join(takewhile(lambda piece: piece not in stops, markup.pieces(format.end))))

    def _without_thinking_markup(
        self, text: str, remove: Callable[[str, str], str], strip: Callable[[str], str]
    ) -> str:
        """`text` less any thinking markup at one of its ends."""
        for marker in self._thinking.markup:
            if (shorter := remove(strip(text), marker)) != strip(text):
                return self._without_thinking_markup(shorter, remove, strip)
        return text

    def _reply_text(self, reply: Message, can: Abilities, tools: list[dict[str, Any]]) -> str:
        """All that follows the question, in a conversation that ends with `reply`."""
        prompt = Prompt(messages=History([_QUESTION, reply]), tools=tools, options=_NO_GENERATION_PROMPT)
        return self._text(prompt, can).rpartition(_QUESTION)[2]

    def _image_markup(self, can: Abilities) -> str | None:
        """What a second image block adds to a question."""
        one, two = (
            self._text(
                Prompt(messages=History(Message("user", _QUESTION, images=(b"",) * count))),
                replace(can, image_markup=""),
            )
            for count in (1, 2)
        )
        added = two[len(markup.common_start(one, two)) :][: len(two) - len(one)].strip()
        plain = self._text(_conversation(_CHAT), can)
        # A template may give each image a message of its own, whose markup stays.
        own = list(
            takewhile(lambda piece: not (markup.MARKER.fullmatch(piece) and piece in plain), markup.pieces(added))
        )
        image = "".join(own) if own and markup.MARKER.fullmatch(own[0]) else ""
        return image if image and _QUESTION in one and (one.count(image), two.count(image)) == (1, 2) else None

    def _tried(self, can: Abilities, conversations: dict[str, list[str]]) -> Abilities:
        found: dict[str, Any] = {
            name: all(self._shows(one, can) for one in some) for name, some in conversations.items()
        }
        return replace(can, **found)

    def _shows(self, conversation: str, can: Abilities) -> bool:
        prompt = _conversation(conversation)
        text = self._text(prompt, can)
        calls = sum(len(message.tool_calls) for message in prompt.messages)
        # A template that wants typed content prints a plain list as Python would, and the other way round.
        return all(m.content in text for m in prompt.messages) and text.count(_VALUE) >= calls and "'text'" not in text

    def _text(self, prompt: Prompt, can: Abilities) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(prompt, can)
        except TemplateTimeoutError:
            raise
        except TemplateError:
            return ""


def _without_turn_end(calls: str, turn_end: str) -> str:
    """A model stops at the marker that ends its turn, and some have a marker of their own for a turn with calls."""
    if (shared := markup.common_end(calls, turn_end)).strip():
        rest = calls.removesuffix(shared)
        # Kimi K3 ends every tag with the same marker, so the turn's end seems to begin inside the last one.
        return rest + markup.pieces(shared)[0] if rest[-1:].isalpha() else rest.rstrip()
    *others, last = markup.pieces(calls.rstrip()) or [""]
    return "".join(others) if turn_end.strip() and markup.MARKER.fullmatch(last) else calls.rstrip()


def _conversation(roles: str) -> Prompt:
    messages: list[Message] = []
    unanswered: list[ToolCall] = []
    for index, role in enumerate(roles.split()):
        text = f"probe_{index}_"
        if role == "result":
            messages.append(Message("tool", text, tool_call_id=unanswered.pop(0).id))
        elif "call" in role:
            ids = [f"probe{index}00{n}" for n in range(1 + (role == "calls"))]
            unanswered = [ToolCall(discovery.NAME, {"probe_a": _VALUE}, id) for id in ids]
            said = text if role == "text+call" else ""
            messages.append(Message("assistant", said, tool_calls=tuple(unanswered), thinking=_MUSING))
        else:
            messages.append(Message("assistant") if role == "silence" else Message(role, text))
    return Prompt(messages=History.raw(messages), tools=_TOOLS if "call" in roles else [])
