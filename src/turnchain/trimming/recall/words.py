"""Search by words, on SQLite's FTS5, which ranks by BM25 and stems English."""

import sqlite3
import unicodedata
import weakref
from collections.abc import Sequence

import regex

# Scripts that put no spaces between words, or that join particles to them.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc"
_WORD = regex.compile(rf"(?V1)([{_UNSPACED}]+)|([[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+)")
_ASCII_WORD = regex.compile(r"[a-z0-9]+")
_HAN, _NOT_LATIN = regex.compile(r"\p{Han}"), regex.compile(r"(?V1)[\p{L}--\p{Latin}]")
# No stemmer covers every language, but in most of them a word's first letters are its stem.
_STEM_LETTERS = 5
# A question is mostly these, and some are rare enough in answers to outrank its subject.
FUNCTION_WORDS = frozenset(
    """a about also am an and any are as at be been but by can could d did do does for from had has have he her hers
    him his how i if in into is it its ll m me my of on or our re s she should so t tell than that the their them then
    there these they this those to us ve was we were what when where which who whom whose why will with would you
    your""".split()  # noqa: SIM905
)
_MOST_TERMS, _MOST_RANKED = 64, 6000


def terms(text: str) -> list[str]:
    if text.isascii():
        return list(_ASCII_WORD.findall(text.lower()))
    found: list[str] = []
    for run, word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
        if word:
            found.append(word[:_STEM_LETTERS] if _NOT_LATIN.match(word) else word)
        else:
            # Overlapping pairs match a word wherever it begins. One Han character is often a word too.
            found += [run[at : at + 2] for at in range(max(len(run) - 1, 1))] + _HAN.findall(run)
    return found


class WordIndex:
    """Texts are numbered from 0, in the order they are added."""

    def __init__(self) -> None:
        self._database = database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, database.close)
        tokenizer = "porter unicode61 remove_diacritics 2 categories 'L* M* N*'"
        database.execute(f'CREATE VIRTUAL TABLE texts USING fts5(terms, tokenize="{tokenizer}")')
        self._count = 0

    def add(self, texts: Sequence[str]) -> None:
        rows = [(number, " ".join(terms(text))) for number, text in enumerate(texts, self._count)]
        with self._database:
            self._database.executemany("INSERT INTO texts(rowid, terms) VALUES (?, ?)", rows)
        self._count += len(rows)

    def keep_first(self, count: int) -> None:
        if count < self._count:
            with self._database:
                self._database.execute("DELETE FROM texts WHERE rowid >= ?", [count])
            self._count = count

    def search(self, question: str, before: int, most: int) -> dict[int, float]:
        """The best matches among the first `before` texts, with their scores."""
        words = list(dict.fromkeys(terms(question)))
        telling = [word for word in words if word not in FUNCTION_WORDS] or words
        # A pasted document has its question at one end.
        if len(telling) > _MOST_TERMS:
            telling = telling[: _MOST_TERMS // 2] + telling[-_MOST_TERMS // 2 :]
        # Terms hold only letters and digits, so quoting them keeps them from being read as operators.
        phrases = [f'"{word}"' for word in telling]
        if before > _MOST_RANKED:
            phrases = self._rarest(phrases)
        if not phrases:
            return {}
        matches = "SELECT rowid, -bm25(texts) AS score FROM texts WHERE texts MATCH ? AND rowid < ?"
        newest = f"{matches} ORDER BY rowid DESC LIMIT ?"
        ranked = f"SELECT * FROM ({newest}) ORDER BY score DESC, rowid DESC LIMIT ?"
        return dict(self._database.execute(ranked, [" OR ".join(phrases), before, _MOST_RANKED, most]))

    def _rarest(self, phrases: list[str]) -> list[str]:
        """Ranking costs time for each text that matches, and a word that thousands hold says little."""
        query = "SELECT count(*) FROM (SELECT 1 FROM texts WHERE texts MATCH ? LIMIT ?)"
        counts = {phrase: self._database.execute(query, [phrase, _MOST_RANKED]).fetchone()[0] for phrase in phrases}
        chosen: list[str] = []
        matches = 0
        for phrase in sorted(filter(counts.get, counts), key=counts.__getitem__):
            matches += counts[phrase]
            if chosen and matches > _MOST_RANKED:
                break
            chosen.append(phrase)
        return chosen
