"""Retrieves for a question in the light of the turns before it, with no model call."""

from collections.abc import Callable, Hashable, Sequence
from itertools import chain, zip_longest

from turnchain.messages.history import History
from turnchain.trimming.recall.words import FUNCTION_WORDS, terms

_POINTING_BACK = frozenset(
    "it its they them their that those this these he him his she her one ones else other same".split()  # noqa: SIM905
)
_OPENINGS = (["and"], ["but"], ["also"], ["so"], ["then"], ["what", "about"], ["how", "about"])
_MOST_EARLIER, _LONGEST_EARLIER = 3, 400


def queries(history: History) -> list[str]:
    """What to search for, given a history that holds the question: that alone, that with its subject, or both."""
    asked = _questions(history)
    question = asked[0]
    if len(asked) == 1 or _stands_alone(question):
        return [question]
    # The subject is in the latest question that had one of its own.
    reach = next((back for back in range(1, len(asked)) if not _leans(asked[back])), len(asked) - 1)
    in_context = " ".join([*(text[:_LONGEST_EARLIER] for text in reversed(asked[1 : reach + 1])), question])
    return [in_context] if _leans(question) else [question, in_context]


def merged[T](results: Sequence[Sequence[T]], identity: Callable[[T], Hashable]) -> list[T]:
    """The results of the queries in turns, each once. The second query adds at most one to their number."""
    if len(results) == 1:
        return list(results[0])
    found: dict[Hashable, T] = {}
    for item in chain.from_iterable(zip_longest(*results)):
        if item is not None:
            found.setdefault(identity(item), item)
    return list(found.values())[: max(map(len, results)) + 1]


def _questions(history: History) -> list[str]:
    """The latest ones, newest first, without pinned examples."""
    asked: list[str] = []
    link = history.tip
    while link.last_user and len(asked) <= _MOST_EARLIER:
        link = link.prefix(link.last_user)
        if asked and link.message.pinned:
            break
        asked.append(link.message.content)
        link = link.parent
    return asked


def _points_back(words: list[str]) -> bool:
    return bool(_POINTING_BACK.intersection(words)) or words[:1] in _OPENINGS or words[:2] in _OPENINGS


def _telling(words: list[str]) -> int:
    return sum(word not in FUNCTION_WORDS and word not in _POINTING_BACK for word in words)


def _leans(question: str) -> bool:
    """Whether it surely needs an earlier turn, like "and what fields does it have?"."""
    words = terms(question)
    return _telling(words) <= (2 if _points_back(words) else 0)


def _stands_alone(question: str) -> bool:
    """Whether it surely does not. The signs are English ones, so other languages get both queries."""
    words = terms(question)
    is_english = len(FUNCTION_WORDS.intersection(words)) >= 2
    return is_english and not _points_back(words) and _telling(words) >= 2
