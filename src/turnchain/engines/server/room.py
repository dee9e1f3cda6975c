"""Makes requests take turns on a server whose slots share one pool of tokens."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Room:
    """Used on the client's loop only. A server does not say that its pool is shared, so that is learned by failing."""

    def __init__(self) -> None:
        self.pool_tokens: int | None = None
        self._taken = 0
        self._freed = asyncio.Condition()

    @asynccontextmanager
    async def taken(self, tokens: int) -> AsyncIterator[None]:
        async with self._freed:
            await self._freed.wait_for(lambda: not (self.pool_tokens and 0 < self._taken > self.pool_tokens - tokens))
            self._taken += tokens
        try:
            yield
        finally:
            self._taken -= tokens
            async with self._freed:
                self._freed.notify_all()
