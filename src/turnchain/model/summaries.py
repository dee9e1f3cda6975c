"""Has a Model write a conversation's summary: from its warm cache, and in a pause where there is one."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

from turnchain.engines.protocol import Engine
from turnchain.errors import CounterError, LimitError
from turnchain.messages import canonical
from turnchain.messages.history import History
from turnchain.messages.message import Message
from turnchain.model.request import Request
from turnchain.model.run import Run
from turnchain.trimming.window import FOLDED_SYSTEM, Window

_AT_THE_START_OF_A_PROMPT = ("system_prompt", "tools", "template_options")
# Greedy, so that the same turns give the same summary.
_SAMPLING: dict[str, Any] = {"temperature": 0, "seed": 0, "repeat_penalty": 1.1}
# A program that asks again at once should not find the model busy.
_QUIET_SECONDS = 0.1


class Pause:
    """Work for the time between a reply and the next request. It ends when that request comes."""

    def __init__(self) -> None:
        self._ended, self._lock = threading.Event(), threading.Lock()
        self._run: Run | None = None

    def use(self, work: Callable[[], None]) -> None:
        def when_quiet() -> None:
            if not self._ended.wait(_QUIET_SECONDS):
                work()

        threading.Thread(target=when_quiet, name="turnchain-pause", daemon=True).start()

    def watch(self, run: Run) -> None:
        with self._lock:
            if self._ended.is_set():
                raise InterruptedError
            self._run = run

    def end(self) -> None:
        with self._lock:
            self._ended.set()
        if self._run:
            self._run.cancel()


class ModelWriter:
    """Asks with the system prompt and tools of the conversation's last reply, since the cache starts with those."""

    def __init__(
        self, engine: Callable[[], Engine], defaults: Mapping[str, Any], source: History, pause: Pause | None
    ) -> None:
        self._engine, self._pause = engine, pause
        last_reply = next((message for message in reversed(source) if message.role == "assistant"), None)
        inputs = last_reply.inputs if last_reply else ()
        self._options = {"template_options": defaults.get("template_options", {})}
        self._options |= {name: canonical.parse(text) for name, text in inputs if name in _AT_THE_START_OF_A_PROMPT}

    @property
    def name(self) -> Hashable:
        return canonical.digest(self._engine().identity())

    def budget(self, reply_tokens: int) -> int:
        if (limit := self._engine().facts().context_limit) is None:
            raise CounterError("The server does not tell its window. Give it as n_ctx=.")
        return limit - reply_tokens

    def _request(self, window: Window, **more: Any) -> Request:
        options = self._options | _SAMPLING | more
        if self._engine().facts().thinks:
            options["template_options"] = {**options["template_options"], "enable_thinking": False}
        if "system_prompt" in options and window.source.system:
            window = replace(window, adjustments=(FOLDED_SYSTEM,))
        return Request.read(window, options)

    def fits(self, request: History, budget: int) -> bool:
        try:
            return self._request(Window(request)).count(self._engine(), request) <= budget
        except LimitError:
            return False

    def write(self, request: Window, max_tokens: int) -> Message:
        answer = self._answer(self._request(request, max_tokens=max_tokens))
        if answer.tool_calls or answer.invalid_calls:
            answer = self._answer(self._request(request, max_tokens=max_tokens, tools=None))
        return answer

    def _answer(self, request: Request) -> Message:
        run = Run(request, self._engine, streamed=False)
        if self._pause:
            self._pause.watch(run)
        if (reply := run.wait()).state == "cancelled":
            raise InterruptedError
        return reply.message
