"""Reads llama-server's streamed events into deltas and an outcome."""

from typing import Any

from turnchain.engines.protocol import Listener, Outcome, Task
from turnchain.errors import MessageError, ServerError
from turnchain.messages.message import ToolCall, call_id, check_text
from turnchain.messages.receipt import State
from turnchain.prompt.families import HERMES
from turnchain.prompt.reader import ReplyReader
from turnchain.prompt.request import Delta

_STATES: dict[str, State] = {"stop": "complete", "tool_calls": "complete", "length": "length"}


class StreamReader:
    def __init__(self, task: Task, prompt_sha256: str, listener: Listener, *, generic_tools: bool) -> None:
        self._task, self._prompt_sha256, self._listener = task, prompt_sha256, listener
        tools = task.prompt.callable_tools if generic_tools else None
        self._reader = ReplyReader(family=HERMES, tools=tools, id_seed=task.id_seed)
        # A forced generic call arrives as a bare JSON object.
        self._bare_call = generic_tools and task.prompt.must_call
        if self._bare_call:
            self._reader.feed("<tool_call>")
        self._calls: dict[int, tuple[str, str]] = {}
        self._sent_calls = 0
        self._state: State | None = None
        self.counts: dict[str, int | None] = dict.fromkeys(("input_tokens", "cached_tokens", "output_tokens"))

    def feed(self, event: dict[str, Any]) -> None:
        try:
            usage, timings = event.get("usage") or {}, event.get("timings") or {}
            counts = (usage.get("prompt_tokens"), timings.get("cache_n"), usage.get("completion_tokens"))
            self.counts |= {name: int(n) for name, n in zip(self.counts, counts, strict=True) if n is not None}
            for choice in event["choices"]:
                self._read(choice.get("delta") or {})
                if reason := choice.get("finish_reason"):
                    self._state = _STATES[reason]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ServerError(f"llama-server streamed an event that makes no sense ({error!r}).") from None

    def _read(self, fields: dict[str, Any]) -> None:
        text, thinking = fields.get("content") or "", fields.get("reasoning_content") or ""
        check_text(text + thinking, "A reply")
        self._send(Delta(thinking=thinking))
        self._send(self._reader.feed(text))
        for part in fields.get("tool_calls") or ():
            index, function = part["index"], part.get("function") or {}
            if index not in self._calls:
                self._send_calls()
            name, arguments = self._calls.get(index, ("", ""))
            self._calls[index] = (name + (function.get("name") or ""), arguments + (function.get("arguments") or ""))

    def _send(self, delta: Delta) -> None:
        if delta:
            self._listener(delta)

    def _send_calls(self) -> None:
        for number, (name, arguments) in list(enumerate(self._calls.values()))[self._sent_calls :]:
            self._send(Delta(tool_calls=(ToolCall(name, arguments, call_id(self._task.id_seed, number, name)),)))
            self._sent_calls += 1

    def finish(self, *, cancelled: bool) -> None:
        state = "cancelled" if cancelled else self._state
        if state is None:
            raise ServerError("llama-server ended the stream without saying that the reply was finished.")
        if state == "complete":
            self._send(self._reader.feed("</tool_call>" * self._bare_call))
            try:
                self._send_calls()
            except MessageError as error:
                raise ServerError(f"llama-server sent a malformed tool call: {error}") from None
        self._send(self._reader.finish(complete=state == "complete"))
        self._listener(Outcome(state=state, prompt_sha256=self._prompt_sha256, replayable=False, **self.counts))
