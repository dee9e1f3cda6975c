"""Brings a running summary up to a cut."""

import logging
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache

import regex

from turnchain.errors import OutputError
from turnchain.messages import canonical, frames
from turnchain.messages.history import History
from turnchain.messages.indices import Indices
from turnchain.trimming import shortening
from turnchain.trimming.edits import Edits
from turnchain.trimming.protection import Protected
from turnchain.trimming.search import largest
from turnchain.trimming.summary import WrittenSummary, latest_in, said_sha256
from turnchain.trimming.window import Window
from turnchain.trimming.writers import Writer

FAILED = "summary_failed"
INSTRUCTION = "instruction"
_ASK = (
    "Write a summary of our whole conversation so far, with all that any earlier summary says, in at most {words} "
    "words. Keep the names, numbers, dates, facts and decisions. Write only the summary."
)
# The words that introduce the summary in a prompt.
_INTRODUCTION_TOKENS = 24
# A long history that has no summary yet would otherwise hold up its first turn for hours.
_MOST_WINDOWS, _BYTES_PER_TOKEN = 8, 4
_WHOLE_SENTENCES = regex.compile(r".*[\p{Sentence_Terminal}\n]", regex.DOTALL)
_log = logging.getLogger("turnchain")


@dataclass
class _Draft:
    """Whoever needs a summary that a pause is still writing waits for it here."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    summary: WrittenSummary | None = None


@lru_cache(256)
def _draft(key: Hashable) -> _Draft:
    return _Draft()


def covering(
    source: History, dropped: Indices, known: WrittenSummary | None, tokens: int, writer: Writer
) -> tuple[WrittenSummary | None, bool]:
    """A summary of all that is `dropped`, and True. If writing fails, the latest one there is, and False."""
    candidates = [one for one in (latest_in(source), known) if one and one.is_of(source)]
    summary = max(candidates, key=lambda one: one.covers, default=None)
    end = dropped.ranges[-1][1]
    while not summary or summary.end_in(source) < end:
        try:
            draft = _draft((writer.name, tokens, said_sha256(source[:end]), summary and (summary.covers, summary.text)))
            with draft.lock:
                summary = draft.summary = draft.summary or _continued(source, summary, end, tokens, writer)
        except InterruptedError:
            return summary, False
        except Exception as error:
            _log.warning("The summary could not be brought up to date: %s", error)
            return summary, False
    return summary, True


def _continued(
    source: History, earlier: WrittenSummary | None, end: int, tokens: int, writer: Writer
) -> WrittenSummary:
    """`earlier`, and as many of the messages from there to `end` as the writer's window holds."""
    room = max(tokens - _INTRODUCTION_TOKENS, 1)
    instruction, budget = _ASK.format(words=room // 2), writer.budget(room)
    rule = Protected(source)
    oldest = source.tip.prefix(end).short_weight - _MOST_WINDOWS * budget * _BYTES_PER_TOKEN
    in_reach = rule.cut_before(max(source.tip.first(lambda link: link.short_weight >= oldest).length - 1, 0))
    start = max(earlier.end_in(source) if earlier else int(source.system is not None), in_reach)
    its_question = source.tip.prefix(start + 1).last_user

    def request(stop: int) -> Window:
        # This is how the last turn's prompt began, so a model has all but the instruction in its cache.
        asked = source[:stop].append("user", instruction)
        kept = rule.standing | Indices([(max(its_question - 1, 0), its_question), (start, stop + 1)])
        dropped = kept.complement(len(asked))
        return Window(asked, Edits(dropped, shortening.stubs(asked, dropped), summary=earlier))

    def step_end(stop: int) -> int:
        while stop < end and source[stop].role == "tool":
            stop += 1
        return stop

    def fits(count: int) -> bool:
        return writer.fits(request(step_end(start + count)).history, budget)

    count = largest(end - start, fits)
    window = request(stop := step_end(start + max(count, 1)))
    if not count:
        cuts = shortening.to_length(window.source, range(start, stop), budget // (2 * (stop - start)))
        window = replace(window, edits=replace(window.edits, shortened=cuts))
    answer = writer.write(window, room)
    text = answer.content.strip()
    if answer.partial and (whole := _WHOLE_SENTENCES.match(text)):
        text = whole[0].strip()
    if not text:
        raise OutputError("The model wrote no text.")
    # Only this summary's own request is kept, not that of each one before it.
    inputs = [pair for pair in answer.inputs if pair[0] not in frames.PARTS and ":" not in pair[0]]
    inputs += [(INSTRUCTION, canonical.dumps(instruction))] if answer.receipt else []
    covers = stop - (source.system is not None)
    return WrittenSummary(text, covers, said_sha256(source[:stop]), answer.receipt, tuple(inputs))
