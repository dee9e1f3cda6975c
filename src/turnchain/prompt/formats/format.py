"""ToolFormat: the one description of how a model writes its calls."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from turnchain.prompt.formats import markup
from turnchain.prompt.formats.arguments import Arguments, JsonObject, Keywords
from turnchain.prompt.schemas import Schema

# Anything shorter, such as "to=", could stand in any text.
_SHORTEST_OPENER = 8


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A reply's calls read `start`, a call, any more with `between` before each, and `end`."""

    forms: tuple[str, ...]
    """One call, with the slots @name@, @args@, @id@ and @index@. The first form is the template's own."""
    arguments: Arguments = JsonObject()  # noqa: RUF009
    start: str = ""
    between: str | None = "\n"
    """None if the model makes one call at a time."""
    end: str = ""
    strays: tuple[str, ...] = ()
    """Markup that may be left over after a call."""
    ordinary: str = ""
    """Markup that replies without a call hold too, and that therefore cannot announce one."""

    @property
    def markup(self) -> str:
        return " ".join([self.start, *self.forms, self.between or "", self.end, self.arguments.markup])

    def opener(self, form: str) -> str | None:
        """The text that announces a call in this form wherever it stands, if there is such a text."""
        head = markup.SLOT.split(self.start + form)[0].lstrip()
        for marker in markup.MARKER.finditer(head):
            if head[: marker.end()] not in self.ordinary:
                return head[: marker.end()]
        # A namespace ("functions.") is left off, so that a call to a tool outside it is noticed too.
        head = regex.sub(r"\w+\.$", "", head.partition("{")[0]).rstrip()
        return head if len(head) >= _SHORTEST_OPENER else None

    @cached_property
    def openers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(self.opener, self.forms))))

    @cached_property
    def unannounced(self) -> list[str]:
        """What stands before the arguments in each form that has no opener, such as Llama 3's bare object."""
        return [form.partition("@args@")[0] for form in self.forms if not self.opener(form)]

    @cached_property
    def unannounced_pattern(self) -> regex.Pattern[str]:
        brace = r"\s*\{" * isinstance(self.arguments, JsonObject)
        return regex.compile("|".join(markup.pattern(head) + brace for head in self.unannounced) or "(?!)")

    @cached_property
    def end_pattern(self) -> regex.Pattern[str]:
        return regex.compile(r"\s*" + (markup.pattern(self.end) or "(?!)"))

    @cached_property
    def between_pattern(self) -> regex.Pattern[str]:
        """What stands between two calls. In a list with no `end`, only the next call's start shows that it goes on."""
        if self.between is None:
            return regex.compile("(?!)")
        following = r"\S" if self.end else markup.pattern(markup.SLOT.split(self.forms[0])[0])
        return regex.compile(rf"\s*{markup.pattern(self.between)}\s*(?={following})")

    def without_start(self, text: str) -> str:
        start = regex.match(markup.pattern(self.start), text)
        return text[start.end() :] if start else text

    @cached_property
    def last_characters(self) -> frozenset[str]:
        """A call can be whole only once one of these has come."""
        return frozenset(form.replace("@args@", "}").rstrip()[-1] for form in self.forms)

    @cached_property
    def _patterns(self) -> list[tuple[regex.Pattern[str], regex.Pattern[str]]]:
        """What stands before and after the arguments in each form."""
        halves = (map(markup.pattern, form.split("@args@")) for form in self.forms)
        return [
            (regex.compile(rf"\s*{before}\s*"), regex.compile(rf"\s*{after}" * bool(after))) for before, after in halves
        ]

    def read_call(self, text: str, tools: Mapping[str, Schema], *, is_all: bool = False) -> tuple[str, Any, int] | None:
        """The name, arguments and end of the call that `text` starts with.

        If `is_all`, nothing more will come, and closing markup that the model left out is forgiven.
        """
        for before, after in self._patterns:
            if head := before.match(text):
                name = head.groupdict().get("name")
                try:
                    arguments, end = self.arguments.read(text, head.end(), tools.get(name or "", {}), after.pattern)
                except ValueError:
                    continue
                tail = after.match(text, end, partial=is_all and name is not None)
                if tail and isinstance(arguments, dict):
                    return name or tail["name"], arguments, tail.end()
        return None

    def name_in(self, text: str) -> str:
        """The name in a call that cannot be read, if it got that far."""
        heads = (
            regex.match(r"\s*" + markup.pattern(form.partition("@name@")[0] + "@name@"), text)
            for form in self.forms
            if form.index("@name@") < form.index("@args@")
        )
        return next((head["name"] for head in heads if head), "")

    def before_arguments(self, name: str) -> str:
        """All that a reply holds before the arguments of its first call."""
        head = (self.start + self.forms[0]).partition("@args@")[0].lstrip()
        return head.replace("@name@", name).replace("@id@", "a" * 9).replace("@index@", "0")

    def after_arguments(self) -> str:
        return markup.SLOT.split((self.forms[0] + self.end).partition("@args@")[2])[0]

    def write(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        """Calls as the model would write them, for a template that cannot."""
        assert isinstance(self.arguments, JsonObject | Keywords)
        before, after = self.forms[0].split("@args@")
        written = (
            before.replace("@name@", name) + self.arguments.write(arguments) + after.replace("@name@", name)
            for name, arguments in calls
        )
        return self.start + (self.between or "").join(written) + self.end
