"""Edits: all the ways in which a prompt differs from its conversation. They are applied here, and nowhere else."""

from dataclasses import dataclass, replace
from typing import Any

from turnchain.messages.history import History
from turnchain.messages.indices import Excerpt, Indices, Shortening
from turnchain.messages.message import Message
from turnchain.trimming.summary import WrittenSummary

# Given "user:" and "assistant:" lines, or no word on what they are for, a small model just repeats the last of them.
_RECALLED = """Earlier parts of this conversation were left out. These lines are quoted from them:
{lines}

Using the facts in those lines where they help, answer this: """
_SPEAKERS = {"user": "I said", "assistant": "You said", "tool": "A tool returned"}
_SUMMARY = "Earlier parts of this conversation were left out. This is a summary of them:"


@dataclass(frozen=True)
class Edits:
    """Positions are those of the whole conversation. Inserted text joins a user message, never a system one."""

    dropped: Indices = Indices()  # noqa: RUF009
    shortened: tuple[Shortening, ...] = ()
    summary: WrittenSummary | None = None
    """Stands where the cut is, and changes only when the cut moves."""
    recalled: tuple[Excerpt, ...] = ()
    """Stands before the question, since it changes with each one."""
    context: str = ""
    """Retrieved passages, which stand there too."""

    def apply(self, source: History) -> History:
        """What the model is to see: one message for each that is not dropped."""
        if not (self.shortened or self.summary or self.recalled or self.context):
            return source.without(self.dropped)
        shown = self.dropped.complement(len(source))
        kept = [message for start, stop in shown.ranges for message in source.tip.prefix(stop).since(start)]
        places = {index: place for place, index in enumerate(shown)}
        for cut in self.shortened:
            if (place := places.get(cut.position)) is not None:
                kept[place] = replace(kept[place], content=_with_a_gap(kept[place], cut))
        questions = [index for index, place in places.items() if kept[place].role == "user"]
        for index, text in self._insertions(source, questions):
            message = kept[places[index]]
            kept[places[index]] = replace(message, content=text + message.content)
        return History.raw(kept)

    def _insertions(self, source: History, questions: list[int]) -> list[tuple[int, str]]:
        """The texts to put before kept user messages, innermost first."""
        insertions = []
        if questions and questions[-1] == source.tip.last_user - 1:
            lines = [recalled_line(source, excerpt) for excerpt in self.recalled]
            recalled = _RECALLED.format(lines="\n".join(lines)) if lines else ""
            insertions.append((questions[-1], recalled + self.context))
        if questions and self.summary and self.dropped:
            after_the_cut = (index for index in questions if index > self.dropped[0])
            insertions.append((next(after_the_cut, questions[-1]), f"{_SUMMARY}\n{_quoted(self.summary.text)}\n\n"))
        return insertions

    def shifted(self, by: int) -> Edits:
        """The same edits, once `by` messages have been put first."""
        return replace(
            self,
            dropped=self.dropped.shifted(by),
            shortened=tuple(cut._replace(position=cut.position + by) for cut in self.shortened),
            recalled=tuple(excerpt._replace(position=excerpt.position + by) for excerpt in self.recalled),
        )

    def joined(self, later: Edits) -> Edits:
        """These edits, and those of a later part of the same conversation."""
        return Edits(
            self.dropped | later.dropped,
            self.shortened + later.shortened,
            self.summary or later.summary,
            self.recalled + later.recalled,
            later.context,
        )

    def to_key(self) -> list[Any]:
        """JSON that differs whenever the edits do."""
        return [self.dropped.ranges, self.shortened, self.summary and self.summary.text, self.recalled, self.context]


def recalled_line(source: History, excerpt: Excerpt) -> str:
    message = source[excerpt.position]
    text = message.all_text
    before, after = "…" * (excerpt.start > 0), "…" * (excerpt.stop < len(text))
    speaker = f"{message.name} said" if message.name else _SPEAKERS.get(message.role, message.role)
    return _quoted(f"{speaker}: {before}{text[excerpt.start : excerpt.stop].strip()}{after}")


def _quoted(text: str) -> str:
    """Every line is marked, so that none can pass for the user's own words."""
    return "\n".join(f"> {line}" for line in text.splitlines() if line.strip())


def _with_a_gap(message: Message, cut: Shortening) -> str:
    text = message.content
    whose = f" of result {message.tool_call_id}" if message.tool_call_id else ""
    note = f"[{len(text) - cut.head - cut.tail} characters{whose} are left out here, from position {cut.head}.]"
    return "\n".join(filter(None, [text[: cut.head], note, text[len(text) - cut.tail :]]))


def wrap_question(history: History, prefix: str, suffix: str) -> History:
    """`history` with text put around its last user message."""
    position = history.tip.last_user - 1
    if position < 0 or not (prefix or suffix):
        return history
    question, *rest = history.tip.since(position)
    wrapped = replace(question, content=prefix + question.content + suffix)
    return History.at(history.tip.prefix(position).extend([wrapped, *rest]))
