"""Reads llama-server's streamed events into deltas and an outcome."""

from typing import Any

from turnchain.engines.protocol import Listener, Outcome
from turnchain.engines.server.escaping import ADJUSTMENT, Unescaper
from turnchain.engines.server.requests import Request
from turnchain.errors import ServerError
from turnchain.messages.canonical import digest
from turnchain.messages.message import check_text
from turnchain.messages.receipt import State
from turnchain.prompt.request import Delta, Logprob

_STATES: dict[str, State] = {"stop": "complete", "tool_calls": "complete", "length": "length"}


class StreamReader:
    def __init__(self, request: Request, listener: Listener, *, logprobs: int | None, streamed: bool) -> None:
        self._request, self._listener, self._logprobs, self._streamed = request, listener, logprobs, streamed
        self._has_sent = False
        self.start_again()

    def start_again(self) -> bool:
        """Forget the reply so far. False if a part of it has been passed on."""
        request, self._reader = self._request, self._request.new_reader()
        self._held: list[Delta] = []
        self._unescaper = Unescaper() if request.is_escaped else None
        self._parsed_call: tuple[int, str, str] | None = None
        """The index, name and arguments so far of a call that the server has parsed itself."""
        self._state: State | None = None
        self.counts: dict[str, int | None] = dict.fromkeys(("input_tokens", "cached_tokens", "output_tokens"))
        return not self._has_sent

    def feed(self, event: dict[str, Any]) -> None:
        try:
            event = _in_openais_shape(event) if self._request.path == "/completion" else event
            usage, timings = event.get("usage") or {}, event.get("timings") or {}
            counts = (usage.get("prompt_tokens"), timings.get("cache_n"), usage.get("completion_tokens"))
            self.counts |= {name: int(n) for name, n in zip(self.counts, counts, strict=True) if n is not None}
            for choice in event["choices"]:
                self._send(self._read(choice))
                if reason := choice.get("finish_reason"):
                    self._state = _STATES[reason]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ServerError(f"llama-server streamed an event that makes no sense ({error!r}).") from None

    def _read(self, choice: dict[str, Any]) -> Delta:
        fields = choice.get("delta") or {}
        text, thinking = choice.get("text") or fields.get("content") or "", fields.get("reasoning_content") or ""
        check_text(text + thinking, "A reply")
        # The token that ends the reply has no bytes.
        entries = [entry for entry in (choice.get("logprobs") or {}).get("content", ()) if entry["bytes"]]
        delta = Delta(thinking=thinking, logprobs=tuple(map(self._logprob, entries))) + self._reader.feed(text)
        for part in fields.get("tool_calls") or ():
            if self._parsed_call and self._parsed_call[0] != part["index"]:
                delta += self._whole_call()
            _, name, arguments = self._parsed_call or (0, "", "")
            function = part.get("function") or {}
            self._parsed_call = (
                part["index"],
                name + (function.get("name") or ""),
                arguments + (function.get("arguments") or ""),
            )
        return delta

    def _logprob(self, entry: dict[str, Any]) -> Logprob:
        top = tuple(map(self._logprob, entry.get("top_logprobs", ())[: self._logprobs]))
        data = bytes(entry["bytes"])
        return Logprob(data.decode(errors="replace"), data, float(entry["logprob"]), top)

    def _whole_call(self) -> Delta:
        call, self._parsed_call = self._parsed_call, None
        return self._reader.calls.checked(*call[1:]) if call else Delta()

    def _send(self, delta: Delta, *, is_last: bool = False) -> None:
        if delta := self._unescaper.feed(delta, is_last=is_last) if self._unescaper else delta:
            if self._streamed:
                self._has_sent = True
                self._listener(delta)
            else:
                if not self._held:
                    # An empty delta still tells when the first token came.
                    self._listener(Delta())
                self._held.append(delta)

    def finish(self, *, cancelled: bool) -> None:
        state = "cancelled" if cancelled else self._state
        if state is None:
            raise ServerError("llama-server ended the stream without saying that the reply was finished.")
        if state == "length" and self._reader.stopped:
            state = "complete"
        last = self._whole_call() if state == "complete" else Delta()
        self._send(last + self._reader.finish(complete=state == "complete"), is_last=True)
        for delta in self._held:
            self._listener(delta)
        self._listener(
            Outcome(
                state=state,
                prompt_sha256=digest([self._request.prompt, *map(digest, self._request.images)]),
                written=self._reader.written,
                replayable=False,
                adjustments=(ADJUSTMENT,) * self._request.is_escaped,
                input_tokens=self.counts["input_tokens"],
                cached_tokens=self.counts["cached_tokens"],
                output_tokens=self.counts["output_tokens"],
            )
        )


def _in_openais_shape(event: dict[str, Any]) -> dict[str, Any]:
    reason = event["stop"] and ("length" if event["stop_type"] == "limit" else "stop")
    logprobs = {"content": event.get("completion_probabilities", ())}
    return {
        "choices": [{"text": event["content"], "logprobs": logprobs, "finish_reason": reason}],
        "usage": {"prompt_tokens": event.get("tokens_evaluated"), "completion_tokens": event.get("tokens_predicted")},
        "timings": event.get("timings"),
    }
