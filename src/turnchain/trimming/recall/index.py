"""A search index that follows a conversation from turn to turn.

It gives positions, never text. What is recalled is read from the caller's own history, so it cannot be another
conversation's, nor anything that was deleted.
"""

import re
import threading
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from turnchain.messages.history import History
from turnchain.messages.indices import Excerpt
from turnchain.trimming.recall.words import WordIndex
from turnchain.trimming.search import largest

if TYPE_CHECKING:
    from turnchain.trimming.recall.meanings import MeaningIndex

# A long message is found and recalled in pieces, which end with a sentence or a word where they can.
PIECE = re.compile(r".{1,400}\Z|.{99,399}[.!?\u3002\n](?![0-9a-z])|.{99,399}\s|.{400}", re.DOTALL)
_MOST_INDEXES, _MOST_PIECES = 64, 1_000_000


class Index:
    def __init__(self) -> None:
        self.history = History()
        self.pieces: list[Excerpt] = []
        self.words = WordIndex()
        self._meanings: MeaningIndex | None = None
        self.lock = threading.Lock()

    def follow(self, history: History) -> None:
        """Hold exactly `history`, so that scores depend on nothing else."""
        shared = _shared_length(self.history, history)
        del self.pieces[self.pieces_before(shared) :]
        self.history = history[:shared]
        self.words.keep_first(len(self.pieces))
        if self._meanings:
            self._meanings.keep_first(len(self.pieces))
        pieces, texts = [], []
        for position, message in enumerate(history.tip.since(shared), shared):
            for found in PIECE.finditer("" if message.role == "system" else message.all_text):
                pieces.append(Excerpt(position, *found.span()))
                texts.append(found[0])
        self.words.add(texts)
        self.pieces += pieces
        self.history = history

    def pieces_before(self, position: int) -> int:
        return bisect_left(self.pieces, (position,))

    def meanings(self, embedder: Any, count: int) -> MeaningIndex:
        """Only the first `count` pieces are embedded, since most turns drop nothing new."""
        from turnchain.trimming.recall.meanings import MeaningIndex

        if not self._meanings or self._meanings.embedder is not embedder:
            self._meanings = MeaningIndex(embedder)
        missing = self.pieces[self._meanings.count : count]
        self._meanings.add([self.history[piece.position].all_text[piece.start : piece.stop] for piece in missing])
        return self._meanings

    def is_near(self, history: History) -> bool:
        """Whether `history` starts with at least half of this one, as after a turn, an edit or a rewind."""
        own = self.history
        half = (len(own) + 1) // 2
        if not 0 < half <= len(history) or own[half - 1] != history[half - 1]:
            return False
        return _shared_length(own, history) >= half


_recent: list[Index] = []
_choosing = threading.Lock()


@contextmanager
def index_of(history: History) -> Iterator[Index]:
    with _choosing:
        near = (index for index in _recent if index.is_near(history))
        index = max(near, key=lambda index: _shared_length(index.history, history), default=None) or Index()
        _recent[:] = [*(other for other in _recent if other is not index), index][-_MOST_INDEXES:]
        while len(_recent) > 1 and sum(len(other.pieces) for other in _recent) > _MOST_PIECES:
            del _recent[0]
    with index.lock:
        index.follow(history)
        yield index


def _shared_length(first: History, second: History) -> int:
    if None not in (first.system, second.system) and first.system != second.system:
        # A system prompt is not indexed, and may tell the time.
        return 1 + _shared_length(first[1:], second[1:])
    shortest = min(len(first), len(second))
    # From the end, since most histories differ there if at all.
    differing = largest(shortest, lambda count: first[: shortest - count + 1] != second[: shortest - count + 1])
    return shortest - differing
