"""Lets a model read the parts of a tool result that its window leaves out."""

from itertools import chain
from typing import Any

from turnchain.messages.chain import is_bulky
from turnchain.messages.history import History
from turnchain.trimming.recall.index import PIECE
from turnchain.trimming.recall.words import WordIndex

NAME = "read_result"
DESCRIPTION = "Read the characters that were left out of a long tool result."
ARGUMENTS = {
    "search": "Words to look for in the result.",
    "position": "The character to read from, if there is nothing to look for.",
    "result_id": "Which result. By default the latest long one.",
}
PAGE = 1000


def read_result(
    messages: Any,
    search: str | None = None,
    position: int | None = None,
    result_id: str | None = None,
    page: int = PAGE,
) -> str:
    """About `page` characters of a tool result in `messages`: the best matches for `search`, or those at `position`.

    The answer is for a model, so a mistake is explained in it and raises nothing.
    """
    history = History.raw(messages)
    calls = {call.id: call for message in history for call in message.tool_calls if call.name != NAME}
    results = [message for message in reversed(history) if message.tool_call_id in calls]
    long_ones = list(filter(is_bulky, results))
    # Models also name a result by what they asked for, such as a file's name, or make an id up.
    by_id = (one for one in results if one.tool_call_id == result_id)
    by_argument = (one for one in long_ones if (result_id or "") in calls[one.tool_call_id or ""].arguments_json)
    if result := next(chain(by_id, by_argument), None):
        return _part(result.content, search, position, page)
    if not long_ones:
        return "There is no long result to read."
    latest = long_ones[0]
    return (
        f"[No result has that id. This is from {latest.tool_call_id}.]\n{_part(latest.content, search, position, page)}"
    )


def _part(text: str, search: str | None, position: int | None, page: int) -> str:
    if search:
        return _matches(text, search, page)
    start = min(max(position or 0, 0), len(text))
    stop = min(start + page, len(text))
    return f"{text[start:stop]}\n[Positions {start} to {stop} of {len(text)}.]"


def _matches(text: str, search: str, page: int) -> str:
    pieces, index = list(PIECE.finditer(text)), WordIndex()
    index.add([piece[0] for piece in pieces])
    shown: list[str] = []
    for number in index.search(search, len(pieces), most=page):
        entry = f"[At position {pieces[number].start()}:] {pieces[number][0].strip()}"
        if shown and sum(map(len, shown)) + len(entry) > page:
            break
        shown.append(entry)
    return "\n".join(shown) or f"The result's {len(text)} characters hold none of those words."
