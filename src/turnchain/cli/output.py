"""Printing. A message's text is never left able to drive the terminal."""

import json
import sys
from typing import Any

from turnchain.messages.display import printable


def say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def result(data: Any, text: str, *, as_json: bool) -> None:
    say(json.dumps(data) if as_json else text)


def error(problem: Exception, *, as_json: bool) -> None:
    if as_json:
        say(json.dumps({"error": type(problem).__name__, "message": str(problem)}))
    note(f"turnchain: {problem}")
