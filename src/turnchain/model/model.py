"""Model: a llama.cpp chat model, in this process or behind a llama-server."""

import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

from turnchain.engines.files import check_exists
from turnchain.engines.progress import show_log
from turnchain.engines.protocol import Engine, Facts
from turnchain.engines.settings import LocalSettings, ServerSettings
from turnchain.errors import (
    ConversationWarning,
    CounterError,
    ModelClosedError,
    SettingError,
    TurnchainError,
    needs_extra,
)
from turnchain.messages.history import History
from turnchain.messages.kinds import Messages, Tool
from turnchain.messages.receipt import Receipt
from turnchain.model import foresight, replay
from turnchain.model.fitting import Fitted
from turnchain.model.options import Defaults, Options, WithSchema, WithTools, merged, reply_reserve
from turnchain.model.replay import Inputs
from turnchain.model.reply import Reply
from turnchain.model.request import Request
from turnchain.model.run import Run
from turnchain.model.settings import Settings
from turnchain.model.streams import AsyncStream, Stream
from turnchain.model.summaries import ModelWriter, Pause
from turnchain.trimming.counters import Count
from turnchain.trimming.passages import TEMPLATE, fit_passages
from turnchain.trimming.rule import Drop, Recall, Summary, read_rule
from turnchain.trimming.trim import fit
from turnchain.trimming.window import Window

_DEFAULTABLE = frozenset(Defaults.__annotations__)


@dataclass(frozen=True)
class Budget:
    """Whether a request fits the window. None stands for what a server would not tell."""

    input_tokens: int | None
    max_tokens: int
    context_limit: int | None

    @property
    def remaining(self) -> int | None:
        if self.input_tokens is None or self.context_limit is None:
            return None
        return self.context_limit - self.input_tokens - self.max_tokens

    @property
    def fits(self) -> bool | None:
        return None if self.remaining is None else self.remaining >= 0


class Model:
    """A llama.cpp chat model, in this process (`model_path`) or on a llama-server (`base_url`).

    `model_path` is a GGUF file, its folder, hf://owner/repository:Q4_K_M, ollama://name or lmstudio://name.
    Other keywords are the engine's settings and defaults for each request; docs/model.md lists them. Nothing is loaded
    until it is needed, and any number of threads and tasks may share one Model.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        *,
        base_url: str | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        if (model_path is None) == (base_url is None):
            raise SettingError("Give either model_path (a GGUF file) or base_url (a llama-server).")
        given: dict[str, Any] = {"model_path": model_path, "base_url": base_url, **settings}
        self._given = given = {name: value for name, value in given.items() if value is not None}
        self.defaults = {name: given[name] for name in _DEFAULTABLE & given.keys()}
        kind = LocalSettings if base_url is None else ServerSettings
        if unknown := given.keys() - _DEFAULTABLE - {item.name for item in fields(kind)}:
            where = "a model in this process" if base_url is None else "a server"
            raise SettingError(f"{', '.join(sorted(unknown))} is not a setting for {where}. docs/model.md lists them.")
        self.settings: LocalSettings | ServerSettings = kind(
            **{n: v for n, v in given.items() if n not in _DEFAULTABLE}
        )
        Request.read(History(), self.defaults)
        if model_path is not None:
            check_exists(model_path)
        if self.settings.verbose:
            show_log()
        self._engine: Engine | None = None
        self._lock, self._closed = threading.Lock(), False
        self._pause = Pause()

    def engine(self) -> Engine:
        with self._lock:
            if self._closed:
                raise ModelClosedError("The model is closed. Make a new one.")
            if self._engine is None:
                self._engine = _open(self.settings)
                # Not waiting, because a collection can start on any thread, holding any lock.
                self._finalizer = weakref.finalize(self, self._engine.close, wait=False)
                self._finalizer.atexit = False
            return self._engine

    @property
    def facts(self) -> Facts:
        """What the model can do: see images, think, and call tools in a format of its own."""
        return self.engine().facts()

    @property
    def context_limit(self) -> int | None:
        """The window, in tokens. None if a server does not tell it."""
        return self.facts.context_limit

    def _request(self, prompt: Messages, options: Mapping[str, Any]) -> Request:
        options = self.defaults | merged(options)
        if "template_options" in self.defaults:
            options["template_options"] = {**self.defaults["template_options"], **options["template_options"]}
        return Request.read(prompt, options)

    def tokenize(self, text: str) -> list[int]:
        """The tokens of plain text, with no template and no control tokens."""
        return self.engine().tokenize(text)

    def counter(self, **options: Unpack[Options]) -> Count:
        """A function from a history to the tokens of its whole prompt under these options."""
        return partial(self._count, self._request(History(), options))

    def _count(self, request: Request, kept: History) -> int:
        return request.count(self.engine(), kept)

    def count(self, messages: Messages, tools: Sequence[Tool] | None = None, **options: Unpack[WithSchema]) -> int:
        """The tokens that the engine evaluates for this request: template, tools and images included."""
        request = self._request(messages, {"tools": tools, **options})
        return request.count(self.engine(), request.window.history)

    def render(self, messages: Messages, tools: Sequence[Tool] | None = None, **options: Unpack[WithSchema]) -> str:
        """The prompt's text, as the model gets it. It takes the options of `generate`, and trims nothing."""
        request = self._request(messages, {"tools": tools, **options})
        return self.engine().render(request.prompt(self.engine(), request.window.history))

    @overload
    def budget(self, messages: Messages, **options: Unpack[Options]) -> Budget: ...
    @overload
    def budget(self, messages: Messages, reply_tokens: int | None, /, **options: Unpack[Options]) -> Budget: ...
    def budget(self, messages: Messages, max_tokens: int | None = None, **options: Any) -> Budget:  # type: ignore[misc]
        """Whether the request fits: `input_tokens + max_tokens <= context_limit`."""
        request = self._request(messages, {"max_tokens": max_tokens, **options})
        try:
            tokens = request.count(self.engine(), request.window.history)
        except CounterError:
            tokens = None
        return Budget(tokens, request.sampling["max_tokens"] or 1, self.context_limit)

    def prompt_budget(self, reserve: int | None = None) -> int:
        """The window, less room for the reply."""
        if (limit := self.context_limit) is None:
            raise CounterError("The server does not tell its window. Give it as n_ctx=.")
        reserve = reply_reserve(limit, self.defaults.get("max_tokens") if reserve is None else reserve)
        if type(reserve) is not int or not 0 <= reserve <= limit:
            raise SettingError(f"The room for the reply ({reserve!r}) must be from 0 to the window of {limit} tokens.")
        return limit - reserve

    def trim(
        self,
        messages: Messages,
        reserve: int | None = None,
        tools: Sequence[Tool] | None = None,
        *,
        drop: Drop = "oldest",
        protect: bool = True,
        step: float | None = None,
        budget: int | None = None,
        shorten: bool = True,
        recall: int | Recall | None = None,
        summary: int | Summary | None = None,
        **options: Unpack[WithSchema],
    ) -> Window:
        """Trim to the window less `reserve` for the reply, or to `budget`. Other options are the coming request's."""
        window, budget, count = self._fitting(messages, reserve, {"tools": tools, **options}, budget)
        choices = {"drop": drop, "protect": protect, "shorten": shorten}
        rule = read_rule(window.rule, self, step=step, recall=recall, summary=summary, **choices)
        return fit(window, budget, count, rule)

    def fit_passages(
        self,
        messages: Messages,
        passages: Iterable[Any],
        reserve: int | None = None,
        *,
        history_share: float = 0.5,
        template: str = TEMPLATE,
        recall: int | Recall | None = None,
        summary: int | Summary | None = None,
        **options: Unpack[Options],
    ) -> Window:
        """Trim, and put as many `passages` (best first) as fit before the current question."""
        window, budget, count = self._fitting(messages, reserve, options)
        rule = read_rule(window.rule, self, recall=recall, summary=summary)
        return fit_passages(window, passages, budget, count, rule, history_share=history_share, template=template)

    def summary_writer(self, source: History, pause: Pause | None = None) -> ModelWriter:
        return ModelWriter(self.engine, self.defaults, source, pause)

    def _fitting(
        self, messages: Messages, reserve: int | None, options: Mapping[str, Any], budget: int | None = None
    ) -> tuple[Window, int, Count]:
        request = self._request(messages, options)
        if budget is None:
            budget = self.prompt_budget(request.sampling["max_tokens"] if reserve is None else reserve)
        return request.window, budget, partial(self._count, request)

    def _run(self, prompt: Messages, options: Mapping[str, Any], *, streamed: bool = False) -> Run:
        request = self._request(prompt, options)
        if problem := request.miswiring():
            warnings.warn(problem, ConversationWarning, stacklevel=3)
        self._pause.end()
        return Run(request, self.engine, streamed=streamed, afterwards=self._look_ahead)

    def _look_ahead(self, fitted: Fitted, engine: Engine, reply: Reply) -> None:
        engine.prepare(lambda: foresight.likely_next(fitted, engine, reply.history), fitted.task.conversation)
        wanted = fitted.window.rule and fitted.window.rule.summary
        if wanted and getattr(wanted.writer, "core", wanted.writer) is self and self._given.get("prepare", True):
            earlier, self._pause = self._pause, (pause := Pause())
            earlier.end()
            foresight.summarise_ahead(fitted, engine, reply.history, pause, self.summary_writer(reply.history, pause))

    @overload
    def generate[T](self, prompt: Messages, *, schema: type[T], **options: Unpack[WithTools]) -> Reply[T]: ...
    @overload
    def generate(self, prompt: Messages, **options: Unpack[Options]) -> Reply: ...
    def generate(self, prompt: Messages, **options: Any) -> Reply:
        """Answer `prompt`: a question (after `history`, if given), or a whole conversation or window."""
        return self._run(prompt, options).wait()

    @overload
    async def agenerate[T](self, prompt: Messages, *, schema: type[T], **options: Unpack[WithTools]) -> Reply[T]: ...
    @overload
    async def agenerate(self, prompt: Messages, **options: Unpack[Options]) -> Reply: ...
    async def agenerate(self, prompt: Messages, **options: Any) -> Reply:
        """Like `generate`. Cancelling the task stops the model."""
        async with AsyncStream(self._run(prompt, options)) as stream:
            return [chunk.reply async for chunk in stream if chunk.reply][-1]

    def stream(self, prompt: Messages, **options: Unpack[Options]) -> Stream:
        """The reply in chunks, as it is written. The last chunk, and the stream, hold the whole `reply`."""
        return Stream(self._run(prompt, options, streamed=True))

    def astream(self, prompt: Messages, **options: Unpack[Options]) -> AsyncStream:
        """Like `stream`, for `async for`."""
        return AsyncStream(self._run(prompt, options, streamed=True))

    @overload
    def batch[T](
        self,
        prompts: Iterable[Messages],
        *,
        schema: type[T],
        return_exceptions: Literal[False] = False,
        **options: Unpack[WithTools],
    ) -> list[Reply[T]]: ...
    @overload
    def batch(
        self, prompts: Iterable[Messages], *, return_exceptions: Literal[False] = False, **options: Unpack[Options]
    ) -> list[Reply]: ...
    @overload
    def batch[T](
        self, prompts: Iterable[Messages], *, schema: type[T], return_exceptions: bool, **options: Unpack[WithTools]
    ) -> list[Reply[T] | TurnchainError]: ...
    @overload
    def batch(
        self, prompts: Iterable[Messages], *, return_exceptions: bool, **options: Unpack[Options]
    ) -> list[Reply | TurnchainError]: ...
    def batch(self, prompts: Iterable[Messages], *, return_exceptions: bool = False, **options: Any) -> list[Any]:
        """Answer many prompts together, in order. With `return_exceptions`, a failure takes its prompt's place."""
        if isinstance(prompts, str | History):
            raise SettingError("batch takes a list of prompts. For one prompt or conversation, use generate.")

        def attempt(step: Any) -> Any:
            try:
                return step()
            except TurnchainError as error:
                if not return_exceptions:
                    raise
                return error

        runs: list[Any] = []
        replies: list[Any] = []

        def collect() -> None:
            run = runs[len(replies)]
            replies.append(attempt(run.wait) if isinstance(run, Run) else run)

        try:
            for prompt in prompts:
                runs.append(attempt(lambda: self._run(prompt, options).start()))  # noqa: B023
                # Enough to keep the engine full, without a socket or a queued prompt for each of a million inputs.
                if len(runs) - len(replies) > 4 * self.settings.parallel:
                    collect()
            while len(replies) < len(runs):
                collect()
        finally:
            for run in runs:
                if isinstance(run, Run):
                    run.cancel()
        return replies

    def replay(self, receipt: Mapping[str, Any] | str, history: Messages, **inputs: Unpack[Inputs]) -> Reply:
        """Make a reply again from its receipt and any history that holds its turn. ReplayError names what differs."""
        receipt = Receipt.of(receipt)
        request = replay.request_from(receipt, History.raw(history), dict(inputs), self.defaults)
        replay.check_model(receipt, self.engine().identity())
        runtime = str(receipt.model.get("runtime"))
        reply = Run(request, lambda: self.engine().for_replay(runtime), streamed=False).wait()
        replay.check_result(receipt, reply.receipt)
        return reply

    def close(self) -> None:
        """Free the engine. Requests under way, and later ones, fail with ModelClosedError."""
        with self._lock:
            engine, self._engine, self._closed = self._engine, None, True
        self._pause.end()
        if engine:
            self._finalizer.detach()
            engine.close(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Model, **self._given), ()

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self._given.items() if name not in ("api_key", "chat_template"))
        return f"Model({', '.join(shown)})"


def _open(settings: LocalSettings | ServerSettings) -> Engine:
    if isinstance(settings, ServerSettings):
        from turnchain.engines.server.engine import ServerEngine

        return ServerEngine(settings)
    with needs_extra("local"):
        from turnchain.engines.local.engine import LocalEngine
        from turnchain.engines.local.memory import check_gpu
    check_gpu(settings)
    return LocalEngine(settings)
