"""The engine's one thread: admits requests, takes the step that `steps` chooses, and uses the pauses."""

import atexit
import logging
import threading
import time
import weakref
from collections import deque

from turnchain.engines.local.chunks import LONGEST
from turnchain.engines.local.context import Interrupt, Interrupted
from turnchain.engines.local.guesses import WIDTHS, StepCosts, best_width
from turnchain.engines.local.job import Job
from turnchain.engines.local.pauses import Likely, Pace, Pauses
from turnchain.engines.local.pool import Pool
from turnchain.engines.local.steps import Phase, Read, Write, may_start, next_step
from turnchain.errors import ModelClosedError

_log = logging.getLogger("turnchain")
# A program that asks again at once should not have to share its cores with idle work.
_PAUSE_SECONDS = 0.02
_SHRINK_AFTER_SECONDS = 30.0
_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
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
        self._pauses, self.pace, self._costs = Pauses(pool, self._is_wanted), Pace(), StepCosts()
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
                is_useful = scheduler is self and self._pauses.is_reading_for(job.sequence)
                if scheduler._idling and not is_useful:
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
                else:
                    self._idle()
            except Interrupted:
                pass
            except Exception as error:
                # What llama.cpp holds after a failure is unknown, so all that shared it ends.
                _log.debug("The engine failed.", exc_info=True)
                self._fail(self._running, error)
                self._running = []
                self._pool.layout.forget()
        self._shut_down()

    def _shut_down(self) -> None:
        self._fail([*self._running, *self._waiting], ModelClosedError("The model was closed during this request."))
        try:
            if self._pool.cache.disk and not self._running:
                self._pool.save_idle()
            self._pool.cache.flush()
        finally:
            self._pool.layout.close()
            with _changed:
                _schedulers.discard(self)

    @staticmethod
    def _fail(jobs: list[Job], error: Exception) -> None:
        for job in jobs:
            if job.phase is not Phase.DONE:
                job.fail(error)

    def _step(self) -> None:
        self._unsaved = True
        self.pace.note_busy()
        self._end_cancelled()
        self._admit()
        match next_step(self._running, replies_are_owed=self._owed_to_replies > 0, packs=not self._pool.exact):
            case Read(jobs):
                self._read(jobs)
            case Write(groups):
                started = time.perf_counter()
                for jobs in groups:
                    self._write(jobs)
                self._owed_to_replies -= time.perf_counter() - started
        self._release_done()
        if not self._running:
            self.pace.note_idle()

    def _end_cancelled(self) -> None:
        for job in [job for job in self._waiting.copy() if job.cancelled]:
            self._start(job)
        for job in self._running:
            if job.cancelled:
                job.finish("cancelled")
        self._release_done()

    def _release_done(self) -> None:
        for job in [job for job in self._running if job.phase is Phase.DONE]:
            self._running.remove(job)
            self._pool.release(job.sequence)

    def _admit(self) -> None:
        for job in self._waiting.copy():
            if len(self._running) >= self._parallel:
                break
            try:
                if self._running:
                    for other in (job, *self._running):
                        other.company = self._pool.company_for(other.sequence)
                if not may_start(job, self._running) or self._pool.is_about_to_read(job.sequence):
                    continue
                if not self._pool.admit(job.sequence, len(self._waiting)):
                    break
            except Exception:
                # It fails with the others, or the same admission would be tried for ever.
                self._start(job)
                raise
            self._start(job)

    def _start(self, job: Job) -> None:
        self._running.append(job)
        self._waiting.remove(job)
        job.start()

    def _read(self, jobs: list[Job]) -> None:
        first = jobs[0]
        started, backlog = time.perf_counter(), first.backlog
        rows = self._pool.read([job.sequence for job in jobs])
        seconds = time.perf_counter() - started
        if len(jobs) == 1:
            self.pace.note_reading(backlog - first.backlog, seconds)
        if backlog > LONGEST:
            # Long prompts take turns with each other, and share the time with the replies.
            self._owed_to_replies = seconds
            self._running.remove(first)
            self._running.append(first)
        for job in jobs:
            job.report_reading()
            if job.sequence in rows:
                job.advance(self._pool.context, rows[job.sequence])

    def _write(self, jobs: list[Job]) -> None:
        if len(self._running) == 1 and jobs[0].guesser and jobs[0].backlog == 1:
            return self._write_with_guesses(jobs[0])
        rows = self._pool.decode([(job.sequence, job.pending) for job in jobs])
        for job, row in zip(jobs, rows, strict=True):
            job.advance(self._pool.context, row)

    def _write_with_guesses(self, job: Job) -> None:
        """Each token is sampled as usual. A guess that proves right has its logits ready."""
        tokens = job.pending + self._guesses(job)
        started = time.perf_counter()
        rows = deque(self._pool.decode([(job.sequence, tokens)], "all"))
        while rows and job.phase is Phase.WRITING and job.pending == [tokens[-len(rows)]]:
            job.advance(self._pool.context, rows.popleft())
        self._pool.take_back(job.sequence, len(rows))
        self._costs.note(len(tokens), time.perf_counter() - started)

    def _guesses(self, job: Job) -> list[int]:
        assert job.guesser
        chances = job.guesser.chances(min(max(WIDTHS), job.max_tokens - job.written) - 1)
        # The widest step takes a trial to find, which is put off until a guess is worth making.
        if best_width(chances, self._costs) == 1:
            return []
        return job.guesser.guesses(best_width(chances[: self._pool.widest_step() - 1], self._costs) - 1)

    def _idle(self) -> None:
        layout = self._pool.layout
        if (likely := self._likely) or (self._unsaved and self._pool.cache.disk):
            if self._stays_quiet(_PAUSE_SECONDS, likely):
                self._use_pause()
        elif self._stays_quiet(_SHRINK_AFTER_SECONDS if layout.is_enlarged else None, likely):
            # The room that a burst of callers needed is given back. Their conversations stay in the cache.
            layout.set_aside()
            layout.close()

    def _stays_quiet(self, seconds: float | None, likely: Likely | None) -> bool:
        """Sleep for `seconds` (True), or until there is a request or other idle work than `likely` (False)."""
        with _changed:
            return not _changed.wait_for(lambda: self._waiting or self._closed or self._likely is not likely, seconds)

    def _is_wanted(self) -> bool:
        with _changed:
            return self._closed or any(other._waiting or other._running for other in _schedulers)

    def _use_pause(self) -> None:
        with _changed:
            if self._is_wanted():
                return
            likely, self._likely, self._idling = self._likely, None, True
        try:
            self._pauses.use(likely)
            self._unsaved = self._is_wanted()
        finally:
            with _changed:
                self._idling = False
                self._stop.set(self._closed)
