"""Keeps outside text from becoming special tokens on a server, which parses them anywhere in the prompt."""

import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace

from turnchain.messages.message import ToolCall
from turnchain.prompt import escaping
from turnchain.prompt.request import Delta

SEPARATOR = "\u200b"
ADJUSTMENT = "escaped_markup"
# Every control token of llama.cpp's vocabularies holds one of these.
_OPENINGS = "<[]◁｜〈"  # noqa: RUF001
_SUSPECT = re.compile(f"[{re.escape(_OPENINGS)}]")
_BEFORE_OPENING = re.compile(f"^[^{re.escape(_OPENINGS)}]+(?=..)")
_MOST_REMEMBERED = 100_000
_AS_JSON = "\\u200b"
_ESCAPE = re.compile(f"(?<={_SUSPECT.pattern})(?:{SEPARATOR}|{re.escape(_AS_JSON)})", re.I)


class Escaper:
    """The server does not list its control tokens, so they are found by tokenizing new text with and without them."""

    def __init__(self, special: Iterable[str], pieces: Callable[[str, bool], set[str]]) -> None:
        self._guarded, self._pieces = {text for text in special if len(text) > 1}, pieces
        self._pattern = escaping.any_of(self._guarded)
        self._seen: set[int] = set()
        self._lock = threading.Lock()

    def escaped(self, render: Callable[[Callable[[str], str]], str]) -> tuple[str, bool]:
        """What `render` gives, with an invisible separator inside each special token that outside text spells.

        `render` must pass all outside text through its argument. The flag says whether there was any such token.
        """
        texts: list[str] = []

        def mark(text: str) -> str:
            texts.append(text)
            return escaping.marked(text, _OPENINGS)

        rendered = render(mark)
        self._learn(texts)
        parts = escaping.cut_inside(rendered, self._pattern)
        return SEPARATOR.join(parts), len(parts) > 1

    def _learn(self, texts: Iterable[str]) -> None:
        new = {text for text in texts if hash(text) not in self._seen and _SUSPECT.search(text)}
        if not new:
            return
        joined = "\n".join(sorted(new))
        suspects = {p for p in self._pieces(joined, True) - self._guarded if len(p) > 2 and _SUSPECT.search(p)}
        found = suspects - self._pieces("\n".join(["", *suspects, joined]), False) if suspects else set()
        with self._lock:
            # A token is cut after its first opening character, which is where outside text has its mark.
            self._guarded = self._guarded | found | {_BEFORE_OPENING.sub("", text) for text in found}
            self._pattern = escaping.any_of(self._guarded)
            self._seen = (self._seen if len(self._seen) < _MOST_REMEMBERED else set()) | set(map(hash, new))


class Unescaper:
    """Takes the separators out of a reply that quotes escaped text."""

    def __init__(self) -> None:
        self._held = Delta()

    def feed(self, delta: Delta, *, is_last: bool = False) -> Delta:
        delta = self._held + delta
        (text, held_text), (thinking, held_thinking) = (_split(t, is_last) for t in (delta.text, delta.thinking))
        self._held = Delta(text=held_text, thinking=held_thinking)
        calls = tuple(ToolCall(call.name, _ESCAPE.sub("", call.arguments_json), call.id) for call in delta.tool_calls)
        return replace(delta, text=text, thinking=thinking, tool_calls=calls)


def _split(text: str, is_last: bool) -> tuple[str, str]:
    """What can be passed on, and an ending that may yet turn out to be an escape."""
    text = _ESCAPE.sub("", text)
    openings = (found.start() for found in _SUSPECT.finditer(text, max(len(text) - len(_AS_JSON), 0)))
    end = next((at for at in openings if not is_last and _AS_JSON.startswith(text[at + 1 :].lower())), len(text))
    return text[:end], text[end:]
