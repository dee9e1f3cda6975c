"""Marks outside text while a template renders it, so that no template or tokenizer takes it for markup."""

import re
from collections.abc import Iterable

MARK = "\ud800"
"""Follows each character of outside text that could begin markup. It is a lone surrogate, which no text holds."""

_PRINTED_MARK = "\\ud800"
# SmolLM3's template looks for these anywhere in the system text, obeys them and deletes them.
_SWITCH = re.compile("/(?=think|no_think|system_override)")
_SWITCH_AS_A_WORD = re.compile(rf"(?<!\S)/{MARK}(?=(?:think|no_think|system_override)(?:[.,;]?\s|[.,;]?$))")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)") + ")")


def marked(text: str, openings: Iterable[str]) -> str:
    """`text` with a mark after each of the characters in `openings`."""
    # Text that spells a printed mark must not pass for one.
    text = text.replace("ud800", f"u{MARK}d800")
    if "/" in text:
        text = _SWITCH.sub(f"/{MARK}", text)
    for character in openings:
        if character in text:
            text = text.replace(character, character + MARK)
    return text


def with_switches(system_text: str) -> str:
    """A switch such as /no_think that stands as a word in a system prompt is meant for the template."""
    return _SWITCH_AS_A_WORD.sub("/", system_text)


def with_marks_restored(rendered: str) -> str:
    """Templates that print a value as Python does, or as ASCII JSON, turn each mark into an escape."""
    return rendered.replace(_PRINTED_MARK, MARK)


def unmarked(rendered: str) -> str:
    return rendered.replace(MARK, "")


def cut_inside(rendered: str, guarded: re.Pattern[str]) -> list[str]:
    """The text without its marks, cut after the first character of each `guarded` match that outside text began."""
    if MARK not in rendered:
        return [rendered]
    stretches = rendered.split(MARK)
    text, edges, offset = "".join(stretches), [0], 0
    for stretch in stretches[:-1]:
        offset += len(stretch)
        if stretch and guarded.match(text, offset - 1):
            edges.append(offset)
    return [text[start:stop] for start, stop in zip(edges, [*edges[1:], len(text)], strict=True)]
