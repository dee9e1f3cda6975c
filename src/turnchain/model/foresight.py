"""Uses the pause after a reply to get the next turn ready."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from turnchain.engines.protocol import Engine
from turnchain.errors import TurnchainError
from turnchain.messages.history import History
from turnchain.messages.message import Message
from turnchain.model.fitting import Fitted
from turnchain.model.summaries import Pause
from turnchain.prompt.request import Prompt
from turnchain.trimming import shortening, summarising
from turnchain.trimming.summary import WrittenSummary
from turnchain.trimming.writers import Writer

_STAND_IN = "A few words stand in for whatever comes next."
# A server reads nothing ahead, but a summary is still worth writing before its cut.
_FEWEST_TURNS_AHEAD = 3


def likely_next(
    fitted: Fitted, engine: Engine, answered: History, next_summary: WrittenSummary | None = None
) -> Iterator[Prompt]:
    """The next turn's prompt as the window stands, and as it will stand after a cut that is near."""
    window, calls = fitted.window, answered[-1].tool_calls
    following = [Message("tool", _STAND_IN, tool_call_id=call.id) for call in calls] or [Message("user", _STAND_IN)]
    whole = answered + following
    request = fitted.request if calls else replace(fitted.request, images=())
    edits = window.edits if calls else replace(window.edits, recalled=(), context="")
    if edits.shortened:
        were_cut = window.shortened
        stubs = shortening.stubs(whole, edits.dropped)
        edits = replace(edits, shortened=tuple(cut for cut in stubs if cut.position in were_cut))
    yield request.prompt(engine, edits.apply(whole))
    # A window that starts with a summary cannot be read before the summary is written.
    if window.rule and window.rule.summary and not next_summary:
        return
    if window.upcoming and (dropped := window.upcoming(engine.turns_ahead())) is not None:
        yield request.prompt(engine, replace(edits, dropped=dropped, summary=next_summary).apply(whole))


def summarise_ahead(fitted: Fitted, engine: Engine, answered: History, pause: Pause, writer: Writer) -> None:
    """If a cut is near, write its summary now, and then read the window that starts with it."""
    window = fitted.window

    def work() -> None:
        # The next turn will meet, and report, whatever goes wrong here.
        with suppress(TurnchainError):
            if not (window.rule and window.rule.summary and window.upcoming):
                return
            if dropped := window.upcoming(max(engine.turns_ahead(), _FEWEST_TURNS_AHEAD)):
                tokens = window.rule.summary.tokens
                summary, is_current = summarising.covering(answered, dropped, window.summary, tokens, writer)
                if is_current:
                    engine.prepare(lambda: likely_next(fitted, engine, answered, summary), fitted.task.conversation)

    pause.use(work)
