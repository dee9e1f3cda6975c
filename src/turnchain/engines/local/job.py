"""One request in the engine: turns logits into tokens, and tokens into a reply."""

import codecs
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from turnchain.engines.local.chunks import LONGEST
from turnchain.engines.local.constraint import Constraint
from turnchain.engines.local.context import Context
from turnchain.engines.local.guesses import Guesser
from turnchain.engines.local.sampler import Sampler, logprob_of
from turnchain.engines.local.sequence import KVSequence
from turnchain.engines.local.steps import Company, Phase
from turnchain.engines.progress import Tracker
from turnchain.engines.protocol import Listener, Outcome
from turnchain.messages.receipt import State
from turnchain.prompt.reader import ReplyReader
from turnchain.prompt.request import Delta

# A caller that wakes takes a core from llama.cpp, whose other threads then wait. So fast tokens arrive a few at a time.
_HAND_OVER_SECONDS = 0.03


@dataclass(eq=False, kw_only=True)
class Job:
    sequence: KVSequence
    sampler: Sampler
    constraint: Constraint
    guesser: Guesser | None
    reader: ReplyReader
    piece: Callable[[int], bytes]
    endings: frozenset[int]
    max_tokens: int
    logprobs: int | None
    prompt_sha256: str
    listener: Listener
    track_reading: Callable[[int], Tracker]
    """Makes a tracker for so many tokens."""
    phase: Phase = Phase.WAITING
    company: Company = Company.STEPS
    cached: int = 0
    written: int = 0
    pending: list[int] = field(default_factory=list)
    """Tokens that are part of the reply and not yet evaluated."""
    cancelled: bool = False
    _reading: Tracker | None = None
    _held: list[Delta] = field(default_factory=list)
    _next_hand_over: float = 0.0
    _decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )

    @property
    def backlog(self) -> int:
        return len(self.pending) if self.phase is Phase.WRITING else self.sequence.unread

    def start(self) -> None:
        self.phase, self.cached = Phase.READING, self.sequence.cells
        if self.sequence.unread > LONGEST:
            self._reading = self.track_reading(self.sequence.unread)

    def report_reading(self) -> None:
        if self._reading:
            self._reading.reach(self.sequence.prompt_cells - self.cached)
        if not self.sequence.unread:
            self._end_reading()

    def _end_reading(self) -> None:
        if self._reading:
            self._reading.close()
        self._reading = None

    def advance(self, context: Context, row: int) -> None:
        """Choose the next token from the logits at `row`. A failure here ends this job and no other."""
        self.phase = Phase.WRITING
        try:
            self._advance(context, row)
        except Exception as error:
            self.fail(error)

    def _advance(self, context: Context, row: int) -> None:
        logits = None if self.logprobs is None else context.logits(row).copy()
        token = self.sampler.choose(context, row, self.constraint)
        self.written += 1
        if token in self.endings:
            return self.finish("complete")
        # A token that is forced has no logits, and so no probability to report.
        forced = self.constraint.consume(token, self.max_tokens - self.written if logits is None else 0)
        for other in forced:
            self.sampler.accept(other)
        self.written += len(forced)
        self.pending = [token, *forced]
        if self.guesser:
            self.guesser.add(self.pending)
        delta = self.reader.feed(self._decoder.decode(b"".join(map(self.piece, self.pending))))
        if logits is not None:
            delta.logprobs = (logprob_of(token, logits, self.logprobs or 0, self.piece),)
        if delta:
            self._held.append(delta)
        if self._held and time.monotonic() >= self._next_hand_over:
            self._hand_over()
        self.constraint.follow(self.reader)
        if self.reader.stopped or self.constraint.finished:
            self.finish("complete")
        elif self.written >= self.max_tokens:
            self.finish("length")

    def _hand_over(self) -> None:
        held, self._held, self._next_hand_over = self._held, [], time.monotonic() + _HAND_OVER_SECONDS
        for delta in held:
            self.listener(delta)

    def finish(self, state: State) -> None:
        sequence = self.sequence
        self._end_reading()
        if delta := self.reader.finish(complete=state == "complete"):
            self._held.append(delta)
        self._hand_over()
        self.phase = Phase.DONE
        self.listener(
            Outcome(
                state=state,
                prompt_sha256=self.prompt_sha256,
                input_tokens=sequence.chunks[-1].cells,
                cached_tokens=self.cached,
                output_tokens=self.written,
                written=self.reader.written,
                replayable=sequence.exact_prompt and sequence.exact_reply and self.written > 0,
            )
        )

    def fail(self, error: BaseException) -> None:
        self.phase = Phase.DONE
        self._end_reading()
        self._hand_over()
        self.listener(error)
