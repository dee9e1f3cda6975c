"""Keeps outside text from becoming control tokens on a server, which parses them anywhere in the prompt."""

import re
import threading
from collections.abc import Callable, Iterable

from turnchain.prompt.encoder import any_of

SEPARATOR = "\u200b"
# Every control token of llama.cpp's vocabularies holds one of these.
_SUSPECT = re.compile("[<\\[\\]◁｜〈]")  # noqa: RUF001
_MOST_REMEMBERED = 100_000


class Escaper:
    """The server does not list its control tokens, so they are found by tokenizing new text with and without them."""

    def __init__(self, markers: Iterable[str], pieces: Callable[[str, bool], set[str]]) -> None:
        self._guarded, self._pieces = {marker for marker in markers if len(marker) > 1}, pieces
        self._pattern = any_of(self._guarded)
        self._seen: set[int] = set()
        self._lock = threading.Lock()

    def learn(self, texts: Iterable[str]) -> None:
        new = {text for text in texts if hash(text) not in self._seen and _SUSPECT.search(text)}
        if not new:
            return
        joined = "\n".join(sorted(new))
        suspects = {p for p in self._pieces(joined, True) - self._guarded if len(p) > 2 and _SUSPECT.search(p)}
        found = suspects - self._pieces("\n".join(["", *suspects, joined]), False) if suspects else set()
        with self._lock:
            self._guarded = self._guarded | found
            self._pattern = any_of(self._guarded)
            self._seen = (self._seen if len(self._seen) < _MOST_REMEMBERED else set()) | set(map(hash, new))

    def escape(self, text: str) -> str:
        """`text` with an invisible separator inside each piece of markup."""
        while (escaped := self._pattern.sub(lambda found: found[0][0] + SEPARATOR + found[0][1:], text)) != text:
            text = escaped
        return text
