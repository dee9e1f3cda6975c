"""Reports slow work: to the caller's function, or as a bar in a terminal or a notebook."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from turnchain.messages.display import printable

_log = logging.getLogger("turnchain")
Stage = Literal["download", "load", "read"]
_VERBS = {"download": "Downloading", "load": "Loading", "read": "Reading"}
# Work that ends sooner than this never shows a bar.
_BAR_DELAY_SECONDS = 1.0


@dataclass(frozen=True)
class Progress:
    """How far a slow step has come. `done` and `total` are bytes of a file, or for "read", tokens of a prompt."""

    stage: Stage
    name: str
    done: int
    total: int


type Reporting = Callable[[Progress], object] | bool | None
"""A function to call, True for a bar, or False for neither. None shows a bar in a terminal or a notebook."""


class Tracker:
    """Follows one step. Close it whether or not the step ends well."""

    def __init__(self, reporting: Reporting, stage: Stage, name: str, total: int) -> None:
        self._stage, self._name, self._total = stage, name, total
        self._callback = reporting if callable(reporting) else None
        self._bar = _bar(stage, name, total) if reporting is True or (reporting is None and _is_watched()) else None

    def reach(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        if self._callback:
            try:
                self._callback(Progress(self._stage, self._name, done, self._total))
            except Exception:
                # It runs inside llama.cpp or on the engine's thread, where an error would end other people's requests.
                _log.exception("The progress function failed.")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _bar(stage: Stage, name: str, total: int) -> Any:
    from tqdm import tqdm

    title, unit = f"{_VERBS[stage]} {printable(name)}", " tokens" if stage == "read" else "B"
    return tqdm(desc=title, total=total, unit=unit, unit_scale=True, delay=_BAR_DELAY_SECONDS, leave=False)


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@cache
def show_log() -> None:
    """What `verbose=True` does. llama.cpp has one log for the whole process."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable())
    _log.addHandler(handler)
    _log.setLevel(logging.DEBUG)
