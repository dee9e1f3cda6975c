"""Runs one request on an engine. Any thread may read it, wait for it or cancel it."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from turnchain.engines.protocol import Engine, Outcome
from turnchain.messages.receipt import Receipt
from turnchain.model.finishing import finish
from turnchain.model.fitting import Fitted, fit
from turnchain.model.reply import Reply
from turnchain.model.request import Request
from turnchain.model.second_try import with_repairs
from turnchain.prompt.request import Delta

_log = logging.getLogger("turnchain")


class Run:
    """With `streamed` False, whoever waits is woken once, at the end."""

    def __init__(
        self,
        request: Request,
        engine: Callable[[], Engine],
        *,
        streamed: bool,
        afterwards: Callable[[Fitted, Engine, Reply], None] | None = None,
    ) -> None:
        self._afterwards = afterwards
        # The bound method also keeps the model from being collected, and closed, while this runs.
        self._request, self._open_engine, self._streamed = request, engine, streamed
        self.deltas: list[Delta] = []
        self._end: Outcome | BaseException | None = None
        self._reply: Reply | None = None
        self._times: dict[str, float] = {}
        self._cancel: Callable[[], None] | None = None
        self.has_started = self._cancelled = False
        self._changed, self._starting, self._finishing = threading.Condition(), threading.Lock(), threading.Lock()
        self._wake: Callable[[], None] = lambda: None

    @property
    def has_ended(self) -> bool:
        return self._end is not None

    def start(self, wake: Callable[[], None] | None = None) -> Self:
        """`wake` is called, on any thread, whenever there is more to read."""
        self._wake = wake or self._wake
        with self._starting:
            if not self.has_started:
                self.has_started = True
                try:
                    self._submit()
                except BaseException as error:
                    self._listen(error)
                    raise
        return self

    def _submit(self) -> None:
        self._started_at = time.perf_counter()
        self._engine = self._open_engine()
        self._fitted = fitted = fit(self._request, self._engine)
        if trimmed := len(fitted.window.dropped) - len(self._request.window.dropped):
            _log.info("Dropped %d messages to fit the window; the receipt lists them.", trimmed)
        self._identity, task = self._engine.identity(), replace(fitted.task, streamed=self._streamed)
        self._cancel = with_repairs(self._engine.submit, task, self._request.is_answer)(task, self._listen)
        if self._cancelled:
            self._cancel()

    def _listen(self, event: Delta | Outcome | BaseException) -> None:
        seconds = round(time.perf_counter() - self._started_at, 6)
        self._times.setdefault("first_token_s", seconds)
        if not isinstance(event, Delta):
            self._times["total_s"], self._end = seconds, event
        elif event:
            self.deltas.append(event)
        if self._streamed or self.has_ended:
            with self._changed:
                self._changed.notify_all()
            self._wake()

    def cancel(self) -> None:
        self._cancelled = True
        if self._cancel and not self.has_ended:
            self._cancel()

    def wait_for(self, is_ready: Callable[[], bool]) -> None:
        """Start if need be, and wait until `is_ready` or the end. An interrupt stops the model."""
        try:
            self.start()
            with self._changed:
                self._changed.wait_for(lambda: is_ready() or self.has_ended)
        except BaseException:
            self.cancel()
            raise

    def wait(self) -> Reply:
        self.wait_for(lambda: False)
        with self._finishing:
            if isinstance(self._end, BaseException):
                raise self._end
            if self._reply is None:
                assert self._end
                fitted, engine = self._fitted, self._engine
                self._reply = reply = finish(fitted, self.deltas, self._end, self._identity, self._times)
                _log_reply(reply.receipt)
                if self._afterwards and reply.state != "cancelled":
                    self._afterwards(fitted, engine, reply)
            return self._reply


def _log_reply(receipt: Receipt) -> None:
    counts = receipt.input_tokens, receipt.cached_tokens, receipt.output_tokens
    _log.info("%s prompt tokens, %s of them cached; %s written; %.2f s", *counts, receipt.timings["total_s"])
