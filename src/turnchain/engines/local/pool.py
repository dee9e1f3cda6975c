"""Places sequences in one context's KV cells.

Attention adds up a sequence's cells in the order they lie in, so exact replies need them in the order of their
positions. The pool is therefore a log: cells and sequence ids are only appended, and when either runs out, the running
sequences are saved, the pool is cleared (or made larger) and they are put back.
"""

from dataclasses import dataclass, field

from turnchain.engines.local.cache import Cache, Saved
from turnchain.engines.local.chunks import Chunk, Picture, common_length
from turnchain.engines.local.context import Context, Interrupt, Interrupted, Logits
from turnchain.engines.local.probe import Exactness, Probe
from turnchain.engines.local.weights import Weights
from turnchain.engines.settings import LocalSettings
from turnchain.errors import EngineError

# Fewer tokens than this are read again sooner than their conversation is saved and restored.
_WORTH_SAVING = 128
_WINDOWS_AT_ONCE = 4


@dataclass(eq=False)
class Track:
    """One request's sequence: its prompt, how much of it has been read, and what was generated since."""

    chunks: list[Chunk]
    reserve: int = 0
    id: int = 0
    read: int = 0
    generated: int = 0
    running: bool = True
    exact_prompt: bool = True
    exact_reply: bool = True
    checkpoints: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.keys = [chunk.key for chunk in self.chunks]

    @property
    def cells(self) -> int:
        return self.generated + (self.chunks[self.read - 1].cells if self.read else 0)

    @property
    def position(self) -> int:
        return self.generated + (self.chunks[self.read - 1].position if self.read else 0)

    @property
    def unread(self) -> int:
        return self.chunks[-1].cells + self.generated - self.cells

    @property
    def needs(self) -> int:
        return max(self.chunks[-1].cells + self.reserve, self.cells)


class Pool:
    def __init__(self, weights: Weights, settings: LocalSettings, window: int, cache: Cache, stop: Interrupt) -> None:
        self._weights, self._settings, self._stop, self.cache = weights, settings, stop, cache
        self._rewinds = weights.rewinds
        self._window, self._ceiling = window, _WINDOWS_AT_ONCE * window
        self._context: Context | None = None
        self._probe, self._exactness = Probe(weights, settings), Exactness()
        self._tracks: list[Track] = []
        self._used = 0

    @property
    def context(self) -> Context:
        if self._context is None:
            self._open(self._window, 1)
        assert self._context
        return self._context

    def admit(self, track: Track) -> bool:
        """Give `track` a sequence that holds as much of its prompt as is known. False if it has to wait."""
        running = [other for other in self._tracks if other.running]
        # The last chunk is always read, for its logits.
        wanted = track.keys[:-1]
        if not running:
            self._admit_alone(track, wanted)
        elif sum(other.needs for other in running) + track.needs > self._ceiling or not self._admit_beside(
            track, wanted
        ):
            return False
        if not self._rewinds:
            track.checkpoints = {len(wanted), self.cache.longest_shared(wanted)} - {track.read}
        return True

    def is_about_to_read(self, track: Track) -> bool:
        """Whether a running request is on its way through this one's opening, which is then worth waiting for."""
        wanted = track.keys[:-1]
        return any(other.running and common_length(other.keys, wanted) > other.read for other in self._tracks)

    def _admit_alone(self, track: Track, wanted: list[bytes]) -> None:
        """A lone request starts at the first cell with exact numbers, as it would in a new process."""
        last = self._tracks[0] if len(self._tracks) == 1 and self._tracks[0].exact_prompt else None
        shared = self._shared(last, wanted) if last else 0
        better = self.cache.find(wanted, longer_than=shared, exact=True) if shared else None
        if not last or not shared or better:
            self._set_aside_idle()
            self._restore(track, better or self.cache.find(wanted, longer_than=0, exact=True))
            return
        track.read = shared
        if last.cells - last.generated - track.cells >= _WORTH_SAVING:
            self._save(last)
        self.context.cut(0, track.position)
        self._tracks, self._used = [track], track.cells

    def _admit_beside(self, track: Track, wanted: list[bytes]) -> bool:
        for _ in range(2):
            source = max(self._tracks, key=lambda other: self._shared(other, wanted))
            shared = self._shared(source, wanted)
            found = self.cache.find(wanted, longer_than=shared, exact=False)
            cells = max(track.needs, found[0].cells if found else 0)
            if len(self._tracks) < self.context.sequences and self._used + cells <= self.context.cells:
                break
            if not self._compact(cells, 1):
                return False
        else:
            return False
        if found or not shared:
            self._restore(track, found)
        else:
            track.id, track.read, track.exact_prompt = len(self._tracks), shared, source.exact_prompt
            self.context.share(source.id, track.id, track.position)
            self._tracks.append(track)
        return True

    def _shared(self, other: Track, wanted: list[bytes]) -> int:
        if not self._rewinds and (self._weights.recurrent or not self.context.is_whole(other.id)):
            return 0
        return min(common_length(other.keys, wanted), other.read)

    def _restore(self, track: Track, found: tuple[Saved, int] | None) -> None:
        track.id, track.read = len(self._tracks), 0
        if (
            found
            and found[0].cells <= self.context.cells - self._used
            and self.context.restore(track.id, found[0].state)
        ):
            track.read, track.exact_prompt = found[1], found[0].exact
            if self._rewinds:
                self.context.cut(track.id, track.position)
        self._tracks.append(track)
        self._used += track.cells

    def read_chunk(self, track: Track) -> list[int]:
        """Evaluate the next chunk of a prompt, by itself. After the last one, gives the row of its logits."""
        chunk, rows = track.chunks[track.read], []
        self._take(chunk.cells - track.cells)
        try:
            if isinstance(chunk.content, Picture):
                chunk.content.evaluate(self.context, track.id, track.position)
            else:
                logits: Logits = "last" if chunk is track.chunks[-1] else "none"
                rows = self.context.evaluate([(track.id, track.position, chunk.content)], logits)
        except Interrupted:
            if self._weights.recurrent:
                self.forget()
            raise
        track.read += 1
        track.exact_prompt &= self._is_exact(1)
        if track.read in track.checkpoints:
            self._store(track)
        return rows

    def decode(self, steps: list[tuple[Track, list[int]]], logits: Logits = "last") -> list[int]:
        """Evaluate the newest tokens of several replies together. Gives the rows of their logits."""
        self._take(sum(len(tokens) for _, tokens in steps))
        rows = self.context.evaluate([(track.id, track.position, tokens) for track, tokens in steps], logits)
        exact = self._is_exact(len(steps))
        for track, tokens in steps:
            track.generated += len(tokens)
            track.exact_reply &= exact
        return rows

    def widest_step(self) -> int:
        """How many tokens a reply may take in one step, and give back, with no change to its numbers."""
        return self._probe.widest_step if len(self._tracks) == 1 else 1

    def take_back(self, track: Track, count: int) -> None:
        """Forget the wrong guesses that end the last step."""
        track.generated -= count
        self._used -= count
        self.context.cut(track.id, track.position)

    def _is_exact(self, width: int) -> bool:
        return len(self._tracks) == 1 or (self._exactness.anywhere if width == 1 else self._exactness.together)

    def _take(self, cells: int) -> None:
        if self._used + cells > self.context.cells and not self._compact(cells, 0):
            raise EngineError("The KV cache cannot grow to hold all running replies. Lower parallel or max_tokens.")
        self._used += cells

    def _compact(self, more_cells: int, more_sequences: int) -> bool:
        """Put the running sequences back into an empty pool with room to spare. False if it cannot grow."""
        running = [track for track in self._tracks if track.running]
        states = [self.context.save(track.id) if track.cells else None for track in running]
        self._set_aside_idle()
        needed = sum(track.needs for track in running) + more_cells
        cells, sequences = before = self.context.cells, self.context.sequences
        # Sizes are few and fixed, so that a steady load soon stops reallocating.
        while needed > 0.75 * cells and cells < self._ceiling + self._window:
            cells = min(2 * cells, self._ceiling + self._window)
        while needed > cells:
            cells += self._window
        if more_sequences:
            # A recurrent state is allocated per sequence id; otherwise ids are nearly free.
            sequences = self._settings.parallel + 1 if self._weights.recurrent else self._settings.parallel * 4
        grown = True
        if (cells, sequences) != before:
            try:
                self._open(cells, sequences)
            except EngineError:
                self._open(*before)
                self._ceiling, grown = 0 if before[1] == 1 else before[0], False
        for track, state in zip(running, states, strict=True):
            track.id = len(self._tracks)
            if state is not None and not self.context.restore(track.id, state):
                raise EngineError("llama.cpp could not restore a running sequence.")
            track.exact_prompt &= self._restores_exactly
            self._tracks.append(track)
            self._used += track.cells
        return grown

    def _open(self, cells: int, sequences: int) -> None:
        self.close()
        if sequences > 1:
            self._exactness = self._probe.in_company
        self._context = Context(self._weights, self._settings, cells, sequences, self._stop)

    @property
    def _restores_exactly(self) -> bool:
        """A saved sliding window lacks its oldest cells. Only the CPU's flash attention is blind to the shift."""
        return not self._weights.sliding or (self._settings.flash_attn is not False and not self._weights.on_gpu)

    def _set_aside_idle(self) -> None:
        for track in self._tracks:
            if not track.running:
                self._save(track)
        self.forget()

    def _save(self, track: Track) -> None:
        """Keep a finished prompt's state. Models that cannot rewind were saved at checkpoints instead."""
        if self._rewinds and track.read:
            track.generated = 0
            self.context.cut(track.id, track.position)
            self._store(track)

    def _store(self, track: Track) -> None:
        keys = track.keys[: track.read]
        if (self.cache.capacity or self.cache.disk) and not self.cache.holds(keys):
            exact = track.exact_prompt and self._restores_exactly
            self.cache.add(Saved(keys, track.cells, self.context.save(track.id), exact))

    def save_idle(self) -> None:
        """Move what the pool holds into the cache, when nothing is running. A lone conversation also stays."""
        if len(self._tracks) == 1:
            self._save(self._tracks[0])
        else:
            self._set_aside_idle()

    def can_keep_two(self) -> bool:
        """Whether the cache can hold the current conversation while another window is read."""
        return bool(self.cache.disk) or all(self.context.state_size(t.id) <= self.cache.capacity for t in self._tracks)

    @property
    def is_enlarged(self) -> bool:
        return self._context is not None and self._context.sequences > 1

    def shrink(self) -> None:
        """Give back the room that a burst of callers needed. Their conversations stay in the cache."""
        self._set_aside_idle()
        self.close()

    def forget(self) -> None:
        self._tracks, self._used = [], 0
        if self._context:
            self._context.clear()

    def close(self) -> None:
        if self._context:
            self._context.close()
        self._context = None
