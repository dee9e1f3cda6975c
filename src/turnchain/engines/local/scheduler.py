"""The engine's one thread: admits requests, reads prompts, decodes replies together, and uses the pauses."""

import atexit
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from itertools import groupby

from turnchain.engines.local.chunks import LONGEST, Chunk
from turnchain.engines.local.context import Interrupt, Interrupted
from turnchain.engines.local.job import Job
from turnchain.engines.local.pool import Pool, Track
from turnchain.errors import ModelClosedError

Likely = Callable[[], Iterable[list[Chunk]]]
_log = logging.getLogger("turnchain")
# A program that asks again at once should not have to wait for idle work to stop.
_PAUSE_SECONDS = 0.1
_SHRINK_AFTER_SECONDS = 30.0
_schedulers: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()
# One lock for all engines: they share the cores, so a request to any of them stops the idle work of all.
_changed = threading.Condition()


@atexit.register
def _close_all() -> None:
    """A thread that is still inside llama.cpp when the interpreter ends would crash the process."""
    for scheduler in list(_schedulers):
        scheduler.close(wait=True)


class Scheduler:
    def __init__(self, pool: Pool, stop: Interrupt, parallel: int) -> None:
        self._pool, self._stop, self._parallel = pool, stop, parallel
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._likely: Likely | None = None
        self._unsaved = self._idling = self._closed = False
        self._owed_to_replies = 0.0
        self._thread = threading.Thread(target=self._run, name="turnchain-engine", daemon=True)
        with _changed:
            _schedulers.add(self)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        with _changed:
            if self._closed:
                raise ModelClosedError("The model is closed. Make a new one.")
            self._waiting.append(job)
            for scheduler in _schedulers:
                if scheduler._idling:
                    scheduler._stop.set(True)
            _changed.notify_all()

    def prepare(self, likely: Likely) -> None:
        with _changed:
            self._likely = likely
            _changed.notify_all()

    def close(self, *, wait: bool) -> None:
        with _changed:
            self._closed = True
            self._stop.set(True)
            _changed.notify_all()
        if wait:
            self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            try:
                if self._waiting or self._running:
                    self._step()
                elif (likely := self._likely) or (self._unsaved and self._pool.cache.disk):
                    if self._stays_quiet(_PAUSE_SECONDS, likely):
                        self._use_pause()
                elif self._stays_quiet(_SHRINK_AFTER_SECONDS if self._pool.is_enlarged else None, likely):
                    self._pool.shrink()
            except Interrupted:
                pass
            except Exception as error:
                # What llama.cpp holds after a failure is unknown, so all that shared it ends.
                _log.debug("The engine failed.", exc_info=True)
                self._fail(self._running, error)
                self._running = []
                self._pool.forget()
            finally:
                if self._idling:
                    with _changed:
                        self._idling = False
                        self._stop.set(self._closed)
        self._fail([*self._running, *self._waiting], ModelClosedError("The model was closed during this request."))
        try:
            if self._pool.cache.disk and not self._running:
                self._pool.save_idle()
            self._pool.cache.flush()
        finally:
            self._pool.close()
            with _changed:
                _schedulers.discard(self)

    @staticmethod
    def _fail(jobs: list[Job], error: Exception) -> None:
        for job in jobs:
            if job.track.running:
                job.fail(error)

    def _step(self) -> None:
        self._unsaved = True
        for job in [job for job in self._waiting.copy() if job.cancelled]:
            self._start(job)
        for job in self._running:
            if job.cancelled:
                job.finish("cancelled")
        self._running = [job for job in self._running if job.track.running]
        if self._waiting:
            self._admit()
        reading = [job for job in self._running if job.track.unread]
        writing = [job for job in self._running if job.pending]
        started = time.perf_counter()
        # Short prompts go first, to join the batch. A long one shares time equally with the replies under way.
        reader = min(reading, key=lambda job: job.track.unread > LONGEST, default=None)
        if reader and (reader.track.unread <= LONGEST or not writing or self._owed_to_replies <= 0):
            is_long = reader.track.unread > LONGEST
            if rows := self._pool.read_chunk(reader.track):
                reader.advance(self._pool.context, *rows)
            elif is_long:
                self._owed_to_replies = time.perf_counter() - started
                self._running.remove(reader)
                self._running.append(reader)
        elif len(writing) == 1 and (guessed := self._widest_guess(writing[0])):
            self._check_guess(writing[0], guessed)
        elif writing:
            self._decode(writing)
            self._owed_to_replies -= time.perf_counter() - started
        self._running = [job for job in self._running if job.track.running]

    def _admit(self) -> None:
        for job in self._waiting.copy():
            if len(self._running) >= self._parallel or (self._running and (job.alone or self._running[0].alone)):
                break
            if self._pool.is_about_to_read(job.track):
                continue
            try:
                if not self._pool.admit(job.track):
                    break
            except Exception:
                # It fails with the others, or the same admission would be tried for ever.
                self._start(job)
                raise
            job.cached = job.track.cells
            self._start(job)

    def _start(self, job: Job) -> None:
        self._running.append(job)
        self._waiting.remove(job)

    def _decode(self, writing: list[Job]) -> None:
        # llama.cpp attends to each sequence apart only when all bring the same number of tokens.
        writing.sort(key=lambda job: len(job.pending))
        for length, group in [(size, list(jobs)) for size, jobs in groupby(writing, lambda job: len(job.pending))]:
            width = self._pool.context.batch_size // length
            for jobs in (group[start : start + width] for start in range(0, len(group), width)):
                rows = self._pool.decode([(job.track, job.pending) for job in jobs])
                for job, row in zip(jobs, rows, strict=True):
                    job.advance(self._pool.context, row)

    def _widest_guess(self, job: Job) -> list[int]:
        return next((step for step in reversed(job.guessed_steps()) if len(step) <= self._pool.widest_step()), [])

    def _check_guess(self, job: Job, tokens: list[int]) -> None:
        """Each token is sampled as usual. A guess that proves right has its logits ready."""
        rows = deque(self._pool.decode([(job.track, tokens)], "all"))
        while rows and job.track.running and job.pending == [tokens[-len(rows)]]:
            job.advance(self._pool.context, rows.popleft())
        self._pool.take_back(job.track, len(rows))

    def _stays_quiet(self, seconds: float | None, likely: Likely | None) -> bool:
        """Sleep for `seconds` (True), or until there is a request or other idle work than `likely` (False)."""
        with _changed:
            return not _changed.wait_for(lambda: self._waiting or self._closed or self._likely is not likely, seconds)

    def _wanted(self) -> bool:
        with _changed:
            return self._closed or any(other._waiting or other._running for other in _schedulers)

    def _use_pause(self) -> None:
        with _changed:
            if self._wanted():
                return
            likely, self._likely, self._idling = self._likely, None, True
        for number, chunks in enumerate(likely() if likely else ()):
            if self._wanted() or (number and not self._pool.can_keep_two()):
                break
            track = Track(chunks)
            self._pool.admit(track)
            try:
                # The last chunk holds a stand-in for the next question.
                while track.read < len(chunks) - 1 and not self._wanted():
                    self._pool.read_chunk(track)
            finally:
                track.running = False
        if self._pool.cache.disk and not self._wanted():
            self._pool.save_idle()
            while not self._wanted() and self._pool.cache.flush(1):
                pass
            self._unsaved = self._wanted()
