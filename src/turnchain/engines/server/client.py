"""HTTP to llama-server, on one event loop of its own, so that sync and async callers share one implementation."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import asynccontextmanager
from typing import Any

import httpx
from httpx_sse import EventSource

from turnchain.engines.settings import ServerSettings
from turnchain.errors import (
    ContextOverflowError,
    ModelClosedError,
    ServerAuthError,
    ServerError,
    ServerTimeoutError,
    ServerUnavailableError,
)
from turnchain.messages.display import printable

CONVERSATION_HEADER = "X-Turnchain-Conversation"
_FIRST_WAIT = 0.25


class NotFound(ServerError):
    """The server has no such endpoint or model."""


class PoolFull(ServerError):
    """The requests under way, each of which may fit, together outgrew a pool that their slots share."""


class Client:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._http = httpx.AsyncClient(
            base_url=settings.base_url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else None,
            timeout=None,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
            # Unencrypted prompts go to the named server, never to a proxy that the environment happens to name.
            trust_env=settings.base_url.startswith("https://"),
        )
        self.loop = asyncio.new_event_loop()
        self._lock, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._serve, name="turnchain-http", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.get_loop().run_forever()
            self.loop.run_until_complete(self._shut_down())

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._http.aclose()

    def start[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._closed or not self._thread.is_alive():
                work.close()
                raise ModelClosedError("The model is closed, or was carried across a fork. Make a new one.")
            return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def fetch[T](self, path: str, body: dict[str, Any] | None, conversation: str, kind: type[T]) -> T:
        """One JSON exchange. These are safe to repeat, so any broken connection is retried."""
        async with self._errors(), asyncio.timeout(self._settings.timeout):
            response = await self._send(path, body, conversation, repeatable=True)
            return self._parse(await response.aread(), kind)

    def call(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            return self.start(self.fetch(path, body, "", dict)).result()
        except CancelledError:
            raise ModelClosedError("The model was closed during this request.") from None

    def tokens(self, text: str, **options: bool) -> list[Any]:
        tokens = self.call("/tokenize", {"content": text, **options}).get("tokens")
        if not isinstance(tokens, list):
            raise ServerError("llama-server's /tokenize gave no list of tokens.")
        return tokens

    def pieces(self, text: str, special: bool) -> set[str]:
        """The texts of the tokens in `text`, with control tokens parsed or not."""
        tokens = self.tokens(text, parse_special=special, with_pieces=True)
        return {piece for token in tokens if isinstance(token, dict) and isinstance(piece := token.get("piece"), str)}

    @asynccontextmanager
    async def events(
        self, path: str, body: dict[str, Any], conversation: str
    ) -> AsyncIterator[AsyncIterator[dict[str, Any]]]:
        """A stream's events. The timeout runs from one event to the next; keep-alive comments do not reset it."""
        async with self._errors(), asyncio.timeout(self._settings.timeout) as deadline:
            response = await self._send(path, body, conversation, repeatable=False)

            async def parsed() -> AsyncIterator[dict[str, Any]]:
                async for event in EventSource(response).aiter_sse():
                    if event.data == "[DONE]":
                        return
                    if event.data:
                        deadline.reschedule(self.loop.time() + self._settings.timeout)
                        yield (data := self._parse(event.data, dict))
                        if data.get("stop") is True:
                            return
                raise ServerUnavailableError("The stream from llama-server ended before the reply did.")

            try:
                yield parsed()
            finally:
                await response.aclose()

    async def _send(
        self, path: str, body: dict[str, Any] | None, conversation: str, *, repeatable: bool
    ) -> httpx.Response:
        named = {"model": self._settings.model} if self._settings.model else {}
        request = self._http.build_request(
            "GET" if body is None else "POST",
            path,
            params=named if body is None else None,
            json=None if body is None else body | named,
            headers={CONVERSATION_HEADER: conversation} if conversation else None,
        )
        # A generation is sent again only when it cannot have started: no connection, or "not now".
        for attempt in range(self._settings.max_retries + 1):
            is_last = attempt == self._settings.max_retries
            try:
                response = await self._http.send(request, stream=not repeatable)
            except httpx.TransportError as error:
                if is_last or not (repeatable or isinstance(error, httpx.ConnectError)):
                    raise
            else:
                if response.is_success:
                    return response
                text = (await response.aread()).decode(errors="replace")
                if is_last or response.status_code not in ((429, 502, 503) if repeatable else (429, 503)):
                    raise self._refusal(response.status_code, text)
            await asyncio.sleep(_FIRST_WAIT * 2 ** min(attempt, 5))
        raise AssertionError

    @asynccontextmanager
    async def _errors(self) -> AsyncIterator[None]:
        where = f"llama-server at {self._settings.base_url}"
        try:
            yield
        except TimeoutError:
            raise ServerTimeoutError(
                f"{where} sent nothing for {self._settings.timeout:g} s. Raise timeout=."
            ) from None
        except httpx.HTTPError as error:
            # The cause is dropped: it holds the request, and so the key.
            reason = self._shown(f"{type(error).__name__} {error}")
            raise ServerUnavailableError(f"{where} is not reachable, or broke off ({reason}).") from None

    def _parse[T](self, data: str | bytes, kind: type[T]) -> T:
        try:
            value = json.loads(data)
        except ValueError, RecursionError:
            value = None
        if isinstance(value, dict) and "error" in value:
            raise self._refusal(200, json.dumps(value["error"]))
        if not isinstance(value, kind):
            raise ServerError(f"The answer is not llama-server's JSON: {self._shown(repr(data))}. Check base_url.")
        return value

    def _refusal(self, status: int, text: str) -> Exception:
        message = f"llama-server answered {status}: {self._shown(text)}"
        if "Context size has been exceeded" in text:
            return PoolFull(f"{message}. Its slots share one pool; give each its own with -np, or raise -c.")
        if "exceed_context_size_error" in text:
            return ContextOverflowError(f"{message}. Trim the messages, or give the server's slots more room with -c.")
        if status in (401, 403):
            return ServerAuthError(f"{message}. Check api_key=.")
        if status in (429, 502, 503, 504):
            return ServerUnavailableError(f"{message}. It is loading or busy; try again, or raise max_retries=.")
        return NotFound(message) if status == 404 else ServerError(message)

    def _shown(self, text: str) -> str:
        key = self._settings.api_key
        return printable((text.replace(key, "***") if key else text).strip()[:300])

    def close(self, *, wait: bool) -> None:
        with self._lock:
            was_closed, self._closed = self._closed, True
        if not was_closed:
            self.loop.call_soon_threadsafe(self.loop.stop)
        if wait:
            self._thread.join()
