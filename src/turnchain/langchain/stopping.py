"""Streams that any thread may stop. A plain generator refuses to close while another thread is reading it."""

import threading
from collections.abc import AsyncGenerator, Generator
from typing import Any

from turnchain.model.streams import AsyncStream, Stream


class Stop:
    """Cancels the model's stream for one call, whether or not that has begun."""

    def __init__(self) -> None:
        self._stream: Stream | AsyncStream | None = None
        self._is_set = False

    def watch(self, stream: Stream | AsyncStream) -> None:
        self._stream = stream
        if self._is_set:
            stream.cancel()

    def __call__(self) -> None:
        self._is_set = True
        if self._stream:
            self._stream.cancel()


class Stoppable(Generator[Any, Any]):
    """After `cancel`, and after a `close` during a read, the reader gets the end of the cancelled reply."""

    def __init__(self, items: Any, stop: Stop) -> None:
        self._items, self.cancel, self._reading = items, stop, threading.Lock()

    def send(self, value: Any) -> Any:
        with self._reading:
            return self._items.send(value)

    def throw(self, *error: Any) -> Any:
        self.cancel()
        return self._items.throw(*error)

    def close(self) -> None:
        self.cancel()
        if self._reading.acquire(blocking=False):
            try:
                self._items.close()
            finally:
                self._reading.release()


class AsyncStoppable(AsyncGenerator[Any, Any]):
    def __init__(self, items: Any, stop: Stop) -> None:
        self._items, self.cancel = items, stop

    async def asend(self, value: Any) -> Any:
        return await self._items.asend(value)

    async def athrow(self, *error: Any) -> Any:
        self.cancel()
        return await self._items.athrow(*error)

    async def aclose(self) -> None:
        self.cancel()
        if not self._items.ag_running:
            await self._items.aclose()
