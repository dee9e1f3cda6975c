"""Ranks the dropped pieces against the question, and puts as many as fit before it."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice
from typing import Any

from turnchain.messages.indices import Excerpt
from turnchain.trimming.counters import Count
from turnchain.trimming.edits import recalled_line
from turnchain.trimming.recall.index import index_of
from turnchain.trimming.window import Window

_CANDIDATES = 100
# An answer seldom repeats the words of its question, so a piece lends some of its score to those around it.
_NEIGHBOURS = {-2: 0.15, -1: 0.3, 0: 1, 1: 0.5, 2: 0.25}
_MEANING_WEIGHT = 0.5
_LONGEST_QUERY = 2000
_INTRODUCTION_TOKENS = 30
# A little under the usual rate for English, since too much text costs a second count.
_BYTES_PER_TOKEN = 3.85
_FULL_ENOUGH, _TRIES = 0.87, 3


def with_recalled(window: Window, limit: int, count: Count, embedder: Any) -> Window:
    """`window`, which has been counted, with recalled text up to `limit` tokens in all."""
    source, base = window.source, window.tokens or 0
    room = limit - base - _INTRODUCTION_TOKENS
    if room <= 0 or not source.tip.last_user:
        return window
    ranked = _ranked(window, embedder, most=max(room // 8, 8))
    sizes = {piece: len(recalled_line(source, piece).encode()) + 1 for piece in ranked}
    # Bytes stand in for tokens while choosing. Each count corrects their rate, and one is usually enough.
    best, allowance, tries = window, room * _BYTES_PER_TOKEN, 0
    while (tries < _TRIES or best is window) and (chosen := _within(sizes, allowance)):
        candidate = window.edited(recalled=_joined(chosen))
        if candidate.edits == best.edits:
            break
        tokens, size, tries = count(candidate.history), sum(map(sizes.__getitem__, chosen)), tries + 1
        used = max(tokens - base - _INTRODUCTION_TOKENS, 1)
        allowance = 0.99 * size * room / used
        if tokens > limit:
            allowance = min(allowance, size - 1)
            continue
        best = replace(candidate, tokens=tokens)
        if used >= _FULL_ENOUGH * room:
            break
    return best


def _ranked(window: Window, embedder: Any, most: int) -> list[Excerpt]:
    source = window.source
    question = source.last_question.content if source.last_question else ""
    if len(question) > _LONGEST_QUERY:
        question = f"{question[: _LONGEST_QUERY // 2]} {question[-_LONGEST_QUERY // 2 :]}"
    with index_of(source) as index:
        before = index.pieces_before(window.dropped[-1] + 1)
        searches = [(1.0, index.words.search(question, before, _CANDIDATES))]
        if embedder is not None and before and question.strip():
            searches.append((_MEANING_WEIGHT, index.meanings(embedder, before).search(question, before, _CANDIDATES)))
        scores: dict[int, float] = defaultdict(float)
        for weight, found in searches:
            top = max(found.values(), default=0) or 1
            for number, score in found.items():
                if index.pieces[number].position in window.dropped:
                    for offset, share in _NEIGHBOURS.items():
                        scores[number + offset] += weight * share * score / top
        order = sorted((n for n in scores if 0 <= n < before), key=lambda number: (-scores[number], -number))
        pieces = (index.pieces[number] for number in order)
        return list(islice((piece for piece in pieces if piece.position in window.dropped), most))


def _within(sizes: dict[Excerpt, int], allowance: float) -> list[Excerpt]:
    """The best pieces that fit. One that is too long is passed over for shorter ones."""
    chosen = []
    for piece, size in sizes.items():
        if size <= allowance:
            chosen.append(piece)
            allowance -= size
    return chosen


def _joined(pieces: list[Excerpt]) -> tuple[Excerpt, ...]:
    """In the order they were said, with pieces that touch made one."""
    joined: list[Excerpt] = []
    for piece in sorted(pieces):
        if joined and (joined[-1].position, joined[-1].stop) == (piece.position, piece.start):
            piece = joined.pop()._replace(stop=piece.stop)
        joined.append(piece)
    return tuple(joined)
