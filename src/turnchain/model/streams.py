"""The chunks of one reply, for threads and for tasks."""

import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from turnchain.model.reply import Chunk, Reply
from turnchain.model.run import Run

if TYPE_CHECKING:
    import asyncio


class _Stream:
    def __init__(self, run: Run) -> None:
        self._run, self._read, self._is_over = run, 0, False
        weakref.finalize(self, run.cancel).atexit = False

    def cancel(self) -> None:
        """Stop generating, from any thread. The stream then ends with a reply whose state is "cancelled"."""
        self._run.cancel()

    def close(self) -> None:
        """Like `cancel`, but a stream that has not begun never does."""
        self._is_over |= not self._run.has_started
        self._run.cancel()

    def wait(self) -> Reply:
        """The whole reply, blocking for the rest of it if need be."""
        return self._run.wait()

    def _has_more(self) -> bool:
        return self._read < len(self._run.deltas)

    def _take(self) -> Chunk:
        if not self._has_more():
            self._is_over, chunk = True, Chunk()
            chunk.reply = self._run.wait()
            return chunk
        delta, self._read = self._run.deltas[self._read], self._read + 1
        chunk = Chunk(delta.text)
        chunk.thinking, chunk.tool_calls = delta.thinking, delta.tool_calls
        chunk.invalid_calls, chunk.logprobs = delta.invalid_calls, delta.logprobs
        return chunk


class Stream(_Stream):
    """The chunks of one reply. Closing or dropping it stops the generation."""

    @property
    def reply(self) -> Reply:
        """The whole reply, waiting for the rest of it if need be."""
        return self.wait()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if self._is_over:
            raise StopIteration
        self._run.wait_for(self._has_more)
        return self._take()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Stream):
    """The chunks of one reply. Closing it, or cancelling the task that reads it, stops the generation."""

    _changed: "asyncio.Event | None" = None

    @property
    def reply(self) -> Reply | None:
        """The whole reply, once the generation has ended."""
        return self.wait() if self._run.has_ended else None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if self._is_over:
            raise StopAsyncIteration
        try:
            changed = self._changed or await self._start()
            while not (self._has_more() or self._run.has_ended):
                await changed.wait()
                changed.clear()
        except BaseException:
            self.cancel()
            raise
        return self._take()

    async def _start(self) -> "asyncio.Event":
        import asyncio

        loop = asyncio.get_running_loop()
        changed = self._changed = asyncio.Event()

        def wake() -> None:
            # The caller's loop may have closed with the stream still open.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(changed.set)

        await asyncio.to_thread(self._run.start, wake)
        return changed

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
