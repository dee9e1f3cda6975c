"""Fits a request to an engine: applies the budget rule and fills in the defaults."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from turnchain.engines.protocol import Engine, Task
from turnchain.engines.sampling import LLAMA_CPP_SAMPLING, MAX_SEED, read_sampling
from turnchain.errors import ContextOverflowError, CounterError, LimitError
from turnchain.messages import canonical
from turnchain.messages.blocks import kind_of
from turnchain.model.options import reply_reserve
from turnchain.model.request import Request
from turnchain.trimming import trim
from turnchain.trimming.rule import CACHE_STEP, Rule
from turnchain.trimming.window import Window

_KIND = re.compile(r"[\w-]{1,40}")


@dataclass(frozen=True)
class Fitted:
    request: Request
    task: Task

    @property
    def window(self) -> Window:
        return self.request.window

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


def fit(request: Request, engine: Engine) -> Fitted:
    facts, wanted = engine.facts(), request.sampling["max_tokens"]
    limit, window = facts.context_limit, request.window
    if limit and request.overflow == "trim":
        window = _trimmed(request, engine, max(limit - reply_reserve(limit, wanted), 0))
        request = replace(request, window=window)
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
    return Fitted(request, task)


def _trimmed(request: Request, engine: Engine, budget: int) -> Window:
    window, count = request.window, partial(request.count, engine)
    # Where a server cannot count, its own check remains.
    with suppress(CounterError):
        with suppress(LimitError):
            if window.rule and count(window.history) <= budget:
                return window
        rule = replace(window.rule or Rule(), drop="oldest", protect=True, step=CACHE_STEP)
        return trim.fit(window, budget, count, rule)
    return window
