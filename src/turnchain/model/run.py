"""Runs one plan on an engine, and turns what comes back into chunks and a reply."""

import logging
import time
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import Any, Self

from turnchain.engines.protocol import Engine, Outcome
from turnchain.errors import OutputError
from turnchain.messages import canonical
from turnchain.messages.message import Message
from turnchain.messages.receipt import Receipt
from turnchain.model.plan import Plan
from turnchain.model.reply import Chunk, Reply
from turnchain.model.second_try import with_repairs
from turnchain.prompt.request import Delta

Event = Delta | Outcome | BaseException
_log = logging.getLogger("turnchain")


class Run:
    """With `streamed` False the caller is woken once, at the end."""

    def __init__(self, plan: Plan, engine: Callable[[], Engine], *, streamed: bool) -> None:
        # The bound method also keeps the model from being collected, and closed, while this runs.
        self._plan, self._open_engine, self._streamed = plan, engine, streamed
        self._deltas: list[Delta] = []
        self._cancel: Callable[[], None] | None = None
        self._cancelled = False
        self._queue: SimpleQueue[Event] = SimpleQueue()
        self._times: dict[str, float] = {}
        self._error: BaseException | None = None
        self.reply: Reply | None = None

    def start(self, deliver: Callable[[Event], None] | None = None) -> Self:
        started, plan, send = time.perf_counter(), self._plan, deliver or self._queue.put
        already = len(plan.window.dropped)
        self._engine = self._open_engine()
        task = plan.task(self._engine)
        if trimmed := len(plan.window.dropped) - already:
            _log.info("Dropped %d messages to fit the window; the receipt lists them.", trimmed)
        self._identity = self._engine.identity()
        deltas, times, streamed = self._deltas, self._times, self._streamed

        def listen(event: Event) -> None:
            if not deltas:
                times["first_token_s"] = round(time.perf_counter() - started, 6)
            if isinstance(event, Delta):
                deltas.append(event)
            else:
                times["total_s"] = round(time.perf_counter() - started, 6)
            if streamed or not isinstance(event, Delta):
                send(event)

        self._cancel = with_repairs(self._engine.submit, task, plan.is_answer)(task, listen)
        if self._cancelled:
            self._cancel()
        return self

    def cancel(self) -> None:
        self._cancelled = True
        if self._cancel and not self.reply:
            self._cancel()

    def chunks(self) -> Generator[Chunk, None, None]:
        try:
            if not self._cancel:
                self.start()
            while not self.reply:
                yield self._chunk(self._error or self._queue.get())
        finally:
            self.cancel()

    async def achunks(self) -> AsyncGenerator[Chunk, None]:
        import asyncio

        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def deliver(event: Event) -> None:
            # The caller's loop may have closed with the stream still open.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(queue.put_nowait, event)

        try:
            await asyncio.to_thread(self.start, deliver)
            while not self.reply:
                yield self._chunk(await queue.get())
        finally:
            self.cancel()

    def wait(self) -> Reply:
        return [chunk.reply for chunk in self.chunks() if chunk.reply][-1]

    async def await_reply(self) -> Reply:
        return [chunk.reply async for chunk in self.achunks() if chunk.reply][-1]

    def _chunk(self, event: Event) -> Chunk:
        if isinstance(event, Delta):
            chunk = Chunk(event.text)
            chunk.thinking, chunk.tool_calls = event.thinking, event.tool_calls
            chunk.invalid_calls, chunk.logprobs = event.invalid_calls, event.logprobs
            return chunk
        try:
            if isinstance(event, BaseException):
                raise event
            chunk = Chunk()
            chunk.reply = self.reply = self._finish(event)
        except Exception as error:
            # Nothing more will arrive, so a later wait must fail too, not hang.
            self._error = error
            raise
        return chunk

    def _finish(self, outcome: Outcome) -> Reply:
        plan, deltas = self._plan, self._deltas
        thinking = "".join(delta.thinking for delta in deltas)
        message = Message(
            "assistant",
            "".join(delta.text for delta in deltas),
            tool_calls=tuple(call for delta in deltas for call in delta.tool_calls),
            invalid_calls=tuple(call for delta in deltas for call in delta.invalid_calls),
            thinking=thinking,
        )
        sampling: dict[str, Any] = dict(
            vars(plan.sampling), logit_bias={str(t): by for t, by in plan.sampling.logit_bias.items()}
        )
        if plan.sampling.logprobs is None:
            del sampling["logprobs"]
        receipt = Receipt(
            messages_sha256=plan.earlier.sha256 if plan.has_history else None,
            message_count=len(plan.earlier) if plan.has_history else None,
            dropped=plan.window.dropped,
            inputs=plan.inputs,
            reply_sha256=canonical.digest(message.to_dict()),
            model=dict(self._identity),
            seed=sampling.pop("seed"),
            sampling=sampling,
            tool_choice=plan.tool_choice,
            parallel_tool_calls=plan.template.parallel_tool_calls,
            date=plan.template.date,
            timings=self._times,
            adjustments=list(dict.fromkeys([*plan.adjustments, *outcome.adjustments])),
            state=outcome.state,
            prompt_sha256=outcome.prompt_sha256,
            input_tokens=outcome.input_tokens,
            cached_tokens=outcome.cached_tokens,
            output_tokens=outcome.output_tokens,
            replayable=outcome.replayable,
        )
        answer = replace(message, receipt=receipt, partial=outcome.state != "complete")
        logprobs = None if plan.sampling.logprobs is None else tuple(one for delta in deltas for one in delta.logprobs)
        reply = Reply.of(plan.window.source, answer, thinking=thinking, logprobs=logprobs)
        if outcome.state == "cancelled":
            return reply
        self._engine.prepare(lambda: plan.likely_next(reply.history))
        return reply if answer.tool_calls else replace(reply, parsed=self._parsed(reply))

    def _parsed(self, reply: Reply) -> Any:
        """The answer that the schema asks for, in a reply that holds no good call."""
        plan, must_call = self._plan, self._plan.template.must_call
        if not must_call and (plan.template.schema is None or reply.invalid_calls):
            return None
        if reply.message.partial:
            problem = (
                f"The reply was cut off at {plan.sampling.max_tokens} tokens, before its "
                f"{'tool call' if must_call else 'object'} was whole. Raise max_tokens."
            )
        elif must_call:
            reasons = (call.error for call in reply.invalid_calls)
            problem = " ".join(["A tool call was required, but the reply holds no valid one.", *reasons])
        else:
            try:
                return plan.parse(reply.text)
            except ValueError as error:
                raise OutputError(f"The reply does not match its schema: {error}", reply.text, reply) from error
        raise OutputError(problem, reply.text, reply)


class _Stream:
    def __init__(self, run: Run) -> None:
        self._run = run

    def cancel(self) -> None:
        """Stop generating, from any thread. The stream then ends with a reply whose state is "cancelled"."""
        self._run.cancel()


class Stream(_Stream):
    """The chunks of one reply. Closing or dropping it stops the generation."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._chunks = run.chunks()

    @property
    def reply(self) -> Reply:
        """The whole reply, waiting for the rest of it if need be."""
        return self._run.reply or self._run.wait()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def close(self) -> None:
        self._run.cancel()
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Stream):
    """The chunks of one reply. Closing it, or cancelling the task that reads it, stops the generation."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._chunks = run.achunks()

    @property
    def reply(self) -> Reply | None:
        """The whole reply, once the stream has ended."""
        return self._run.reply

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        return await anext(self._chunks)

    async def aclose(self) -> None:
        await self._chunks.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
