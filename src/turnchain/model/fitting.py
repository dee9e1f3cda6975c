"""Fits a request to an engine: applies the budget rule and fills in the defaults."""

import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from turnchain.engines.protocol import Engine, Task
from turnchain.engines.sampling import LLAMA_CPP_SAMPLING, MAX_SEED, read_sampling
from turnchain.errors import ContextOverflowError, CounterError
from turnchain.messages import canonical
from turnchain.messages.blocks import kind_of
from turnchain.messages.history import History
from turnchain.messages.message import Message
from turnchain.model.options import reply_reserve
from turnchain.model.request import Request
from turnchain.prompt.request import Prompt
from turnchain.trimming import trim
from turnchain.trimming.window import Window, wrap_question

_STAND_IN = "A few words stand in for whatever comes next."
_KIND = re.compile(r"[\w-]{1,40}")


@dataclass(frozen=True)
class Fitted:
    request: Request
    window: Window
    task: Task

    def left_out(self) -> list[str]:
        """For the receipt: each part of a kept message that the model is not shown."""
        kept = list(self.window.history)
        answered = {message.tool_call_id for message in kept}
        found = []
        for index, message in zip(self.window.dropped.complement(len(self.window.source)), kept, strict=True):
            if message.attachments or message.invalid_calls or message.images:
                kinds = [kind_of(canonical.parse(text)) for text in message.attachments]
                kinds += ["invalid_call" for call in message.invalid_calls if call.id not in answered]
                kinds += [] if self.task.prompt.shows_images else ["image"] * len(message.images)
                found += [f"left_out:{index}:{kind if _KIND.fullmatch(kind) else 'block'}" for kind in kinds]
        return found

    def likely_next(self, engine: Engine, answered: History) -> Iterator[Prompt]:
        """The next turn's prompt as the window stands, and as it will stand after a cut that is near."""
        calls = answered[-1].tool_calls
        following = [Message("tool", _STAND_IN, tool_call_id=call.id) for call in calls] or [Message("user", _STAND_IN)]
        whole, context = answered + following, self.window.context if calls else ""
        request = self.request if calls else replace(self.request, images=())
        for dropped in (lambda: self.window.dropped, self.window.upcoming):
            if dropped and (indices := dropped()) is not None:
                yield request.prompt(engine, wrap_question(whole.without(indices), context))


def fit(request: Request, engine: Engine) -> Fitted:
    facts, wanted = engine.facts(), request.sampling["max_tokens"]
    limit, window = facts.context_limit, request.window
    if limit and request.overflow == "trim":
        window = _trimmed(request, engine, max(limit - reply_reserve(limit, wanted), 0))
    prompt = request.prompt(engine, window.history)
    if (tokens := engine.count(prompt) if limit else None) is not None and limit:
        if tokens + (wanted or 1) > limit:
            raise ContextOverflowError(
                f"The prompt's {tokens} tokens and {wanted or 1} for the reply exceed the window of {limit}. "
                'Trim the messages, pass overflow="trim", lower max_tokens, or raise n_ctx.',
                {"prompt": tokens, "reply": wanted or 1},
            )
        wanted = wanted or limit - tokens
    defaults = {"max_tokens": wanted, "seed": secrets.randbelow(MAX_SEED + 1)}
    opening = next((m.content for m in window.source[:256] if m.role == "user" and not m.pinned), "")
    task = Task(
        prompt=prompt,
        sampling=read_sampling(LLAMA_CPP_SAMPLING, facts.sampling, defaults, request.sampling),
        input_tokens=tokens,
        conversation=canonical.digest(["conversation", str(request.conversation or opening)])[:32],
        named=bool(request.conversation),
        id_seed=window.source.sha256,
        alone=request.is_replay,
    )
    return Fitted(request, window, task)


def _trimmed(request: Request, engine: Engine, budget: int) -> Window:
    # Where a server cannot count, its own check remains.
    with suppress(CounterError):
        window = trim.fit(request.window, budget, lambda kept: request.count(engine, kept))
        if window.dropped != request.window.dropped or not request.window.upcoming:
            return window
    return request.window
