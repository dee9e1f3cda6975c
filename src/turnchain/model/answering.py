"""Tools and a schema together: the model decides freely whether to call, and only its final answer is held.

One grammar for both would turn an answer in prose into whichever of the two came nearer, often yet another call.
"""

import threading
from collections.abc import Callable
from dataclasses import replace

from turnchain.engines.protocol import Engine, Listener, Outcome, Task
from turnchain.prompt.request import Delta


class CallOrAnswer:
    """Runs `task`. If the reply holds no call and `is_answer` refuses its text, runs it again, held to the schema."""

    def __init__(self, engine: Engine, task: Task, listener: Listener, is_answer: Callable[[str], bool]) -> None:
        self._engine, self._task, self._listener, self._is_answer = engine, task, listener, is_answer
        self._held: list[Delta] = []
        self._has_called = self._cancelled = False
        self._cancel_second: Callable[[], None] | None = None
        self._cancel_first = engine.submit(task, self._on_first)

    def cancel(self) -> None:
        self._cancelled = True
        (self._cancel_second or self._cancel_first)()

    def _on_first(self, event: Delta | Outcome | BaseException) -> None:
        if isinstance(event, Delta):
            self._held.append(event)
            self._has_called |= bool(event.tool_calls or event.invalid_calls)
            if self._has_called:
                self._release()
        elif isinstance(event, Outcome) and not self._has_called and event.state != "cancelled":
            # This is the engine's own thread, which must neither wait for the engine nor run a caller's validators.
            threading.Thread(target=self._settle, args=(event,), name="turnchain-answer", daemon=True).start()
        else:
            self._release()
            self._pass_on(event)

    def _settle(self, outcome: Outcome) -> None:
        try:
            if outcome.state == "complete" and self._is_answer("".join(delta.text for delta in self._held)):
                self._release()
                self._pass_on(outcome)
                return

            def on_second(event: Delta | Outcome | BaseException) -> None:
                if isinstance(event, Outcome):
                    event = replace(event, replayable=event.replayable and outcome.replayable)
                self._pass_on(event)

            held = replace(self._task, prompt=replace(self._task.prompt, tool_choice="answer"))
            self._cancel_second = self._engine.submit(held, on_second)
            if self._cancelled:
                self._cancel_second()
        except Exception as error:
            self._listener(error)

    def _release(self) -> None:
        held, self._held = self._held, []
        for delta in held:
            self._listener(delta)

    def _pass_on(self, event: Delta | Outcome | BaseException) -> None:
        if isinstance(event, Outcome) and event.state == "cancelled":
            # A receipt does not say in which of the two runs the reply was stopped.
            event = replace(event, replayable=False)
        self._listener(event)
