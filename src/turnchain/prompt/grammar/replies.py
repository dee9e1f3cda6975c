"""The grammar of a whole reply: its thinking, its calls, or the answer that a schema asks for."""

from dataclasses import dataclass
from functools import cached_property

from turnchain.prompt.formats import markup
from turnchain.prompt.formats.format import ToolFormat
from turnchain.prompt.grammar import gbnf
from turnchain.prompt.grammar.nodes import (
    Chars,
    Node,
    Repeat,
    Rule,
    Until,
    Watch,
    either,
    name_other_than,
    optional,
    series,
)
from turnchain.prompt.grammar.notation import Notation
from turnchain.prompt.grammar.values import Values
from turnchain.prompt.request import Prompt
from turnchain.prompt.thinking import Stage, Thinking

_MOST_FRAMES = 3


@dataclass(frozen=True)
class ReplyGrammar:
    prompt: Prompt
    format: ToolFormat
    thinking: Thinking
    stage: Stage
    many_calls: bool
    after_answer: str = ""
    """What the model expects to write after the answer. The answer's last token may hold the start of it."""

    def held(self) -> Node:
        """For a reply that must be a call, or must match the schema."""
        if not self.prompt.must_call:
            schema = self.prompt.schema or {}
            ending: Node = ""
            for character in reversed(self.after_answer):
                ending = optional(series(character, ending))
            value = Values(schema, Notation(": ")).value(schema)
            return series(self._before_answer(), value, ending, markup.GAP)
        frames = Repeat(either(*self.thinking.frames), 0, _MOST_FRAMES) if self.thinking.frames else ""
        calls = self._calls
        if self.many_calls and not self.format.start:
            calls = Rule(series(calls, Repeat(series(self._between, calls))))
        return series(self._thought(), frames, markup.GAP, calls)

    def callers_own(self) -> str:
        """The request's GBNF grammar, after any thinking."""
        return gbnf.gbnf_after(self._before_answer(), self.prompt.grammar or "")

    def once_opened(self) -> Node:
        """For what the model has opened by itself. Its last token may hold the start of whatever comes next."""
        return series(self._calls, Repeat(Chars("\0", negated=True)) if self.many_calls else "")

    def watching(self) -> Node:
        """Any reply, in which each call that the model opens after its thinking is held to its tool."""
        text = Rule()
        text.body = Watch(
            {key: series(rest, text if self.many_calls else "") for key, rest in self._by_trigger.items()}
        )
        if self.stage not in ("in thought", "may think"):
            return text
        thought = Watch({self.thinking.closes: text})
        return thought if self.stage == "in thought" else either(text, series(markup.GAP, self.thinking.opens, thought))

    def _thought(self) -> Node:
        thought = series(Until(self.thinking.closes), markup.GAP)
        if self.stage == "may think":
            return optional(series(self.thinking.opens, thought))
        return thought if self.stage == "in thought" else ""

    def _before_answer(self) -> Node:
        lead = self.thinking.before_answer
        # A prompt that has begun the answer stops short of the white space before it.
        return series(self._thought(), lead[len(lead.rstrip()) :] if self.stage == "in answer" else lead)

    @cached_property
    def _calls(self) -> Node:
        """From an opener to the end of what it opened: one call or, in a format with a `start`, its list of calls."""
        return Rule(either(*(series(trigger, rest) for trigger, rest in self._by_trigger.items())))

    @cached_property
    def _by_trigger(self) -> dict[str, Node]:
        """For each text that shows a call to have begun, what must follow it."""
        found: dict[str, list[Node]] = {}
        for form in self.format.forms:
            first = (self.format.start + form).lstrip()
            if opener := self.format.opener(form):
                found.setdefault(opener, []).append(self._call(first.removeprefix(opener)))
                continue
            head, _, tail = first.partition("@args@")
            for name, arguments in self._arguments.items():
                trigger, *rest = markup.SLOT.split(head.replace("@name@", name), maxsplit=1)
                text = ("@{}@{}".format(*rest) if rest else "") + "@args@" + tail
                found.setdefault(trigger, []).append(markup.grammar(text, {"name": name, "args": arguments}))
        return {trigger: Rule(series(either(*rests), self._after_first)) for trigger, rests in found.items()}

    @cached_property
    def _after_first(self) -> Node:
        if not self.format.start:
            return markup.GAP
        call = either(*(self._call(form.strip()) for form in self.format.forms))
        more = Repeat(series(self._between, call)) if self.many_calls else ""
        return Rule(series(more, markup.GAP, markup.grammar(self.format.end.strip()), markup.GAP))

    @cached_property
    def _between(self) -> Node:
        between = self.format.between or ""
        return series(markup.GAP, markup.grammar(between.strip()), markup.GAP, markup.GAP)

    def _call(self, form: str) -> Node:
        """One call to any tool. What stands before the first name or argument is the same for all of them."""
        shared = min(form.index("@name@"), form.index("@args@"))
        tools: list[tuple[Node, Node]] = list(self._arguments.items())
        tools += [] if self.prompt.must_call else [self._other_tool]
        rests = (markup.grammar(form[shared:].rstrip(), {"name": name, "args": args}) for name, args in tools)
        return series(markup.grammar(form[:shared]), either(*rests))

    @cached_property
    def _arguments(self) -> dict[str, Node]:
        return {name: Rule(self.format.arguments.grammar(one)) for name, one in self.prompt.callable_tools.items()}

    @cached_property
    def _other_tool(self) -> tuple[Node, Node]:
        """A tool that was not offered is let through, and reported. Held to the names, it would become another."""
        return name_other_than(self._arguments), Rule(self.format.arguments.grammar({"additionalProperties": True}))
