"""What the engine does next. These are pure functions of where its jobs stand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from turnchain.engines.local.chunks import LONGEST


class Phase(Enum):
    WAITING = auto()
    READING = auto()
    WRITING = auto()
    DONE = auto()


class Company(Enum):
    """How much a job can share with others and still get the numbers that it needs."""

    STEPS = auto()
    CONTEXT = auto()
    """It may run beside others, in steps of its own."""
    NONE = auto()


class Progress(Protocol):
    @property
    def phase(self) -> Phase: ...

    @property
    def company(self) -> Company: ...

    @property
    def backlog(self) -> int:
        """The tokens that it has ready to evaluate: the rest of its prompt, or the newest of its reply."""


@dataclass(frozen=True)
class Read[J: Progress]:
    """Evaluate the next piece of one prompt, or all that is left of several."""

    jobs: list[J]


@dataclass(frozen=True)
class Write[J: Progress]:
    """Evaluate the newest tokens of every reply, a group at a time."""

    groups: list[list[J]]


def may_start(job: Progress, running: Sequence[Progress]) -> bool:
    return not running or all(one.company is not Company.NONE for one in (job, *running))


def next_step[J: Progress](running: Sequence[J], *, replies_are_owed: bool, packs: bool) -> Read[J] | Write[J] | None:
    """Short prompts go first, to join the batch. A long one shares time equally with the replies under way."""
    reading = [job for job in running if job.phase is Phase.READING]
    writing = [job for job in running if job.phase is Phase.WRITING]
    if short := [job for job in reading if job.backlog <= LONGEST]:
        return Read(next(_batches(short)) if packs else short[:1])
    if reading and not (writing and replies_are_owed):
        return Read(reading[:1])
    return Write(list(_groups(writing))) if writing else None


def _groups[J: Progress](writing: list[J]) -> Iterator[list[J]]:
    # llama.cpp attends to each sequence apart only when all bring the same number of tokens.
    by_backlog: dict[int, list[J]] = {}
    for job in writing:
        if job.company is Company.STEPS:
            by_backlog.setdefault(job.backlog, []).append(job)
        else:
            yield [job]
    for alike in by_backlog.values():
        yield from _batches(alike)


def _batches[J: Progress](jobs: list[J]) -> Iterator[list[J]]:
    """The jobs in order, split where one evaluation can take no more."""
    batch: list[J] = []
    for job in jobs:
        if batch and sum(other.backlog for other in batch) + job.backlog > LONGEST:
            yield batch
            batch = []
        batch.append(job)
    yield batch
