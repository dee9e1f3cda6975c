"""Printing. A message's text is never left able to drive the terminal."""

import json
import sys
from typing import Any

from turnchain.messages.display import printable


def say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def think(text: str) -> None:
    """Thinking goes to standard error, so that a pipe gets the answer alone. A terminal shows it faint."""
    if text:
        shown = printable(text)
        print(f"\x1b[2m{shown}\x1b[0m" if sys.stderr.isatty() else shown, end="", file=sys.stderr, flush=True)


def exactly(text: str) -> None:
    """Byte for byte into a file or a pipe."""
    if sys.stdout.isatty():
        return say(text)
    sys.stdout.buffer.write(text.encode())


def result(data: Any, text: str, *, as_json: bool) -> None:
    say(json.dumps(data) if as_json else text)


def error(problem: Exception, *, as_json: bool) -> None:
    if as_json:
        say(json.dumps({"error": type(problem).__name__, "message": str(problem)}))
    note(f"turnchain: {problem}")
