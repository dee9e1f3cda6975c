"""Runs prompts on a llama-server."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from turnchain.engines.protocol import Facts, Listener, Task
from turnchain.engines.sampling import Sampling
from turnchain.engines.server.client import Client, PoolFull
from turnchain.engines.server.description import Description, media_marker, model_of
from turnchain.engines.server.room import Room
from turnchain.engines.server.slots import Slots
from turnchain.engines.server.stream import StreamReader
from turnchain.engines.settings import ServerSettings
from turnchain.errors import ContextOverflowError, ImageError, ModelClosedError, ServerError
from turnchain.prompt.request import Prompt
from turnchain.prompt.sandbox import check_length

# Other clients may fill a shared pool too.
_TRIES_FOR_ROOM = 4


class ServerEngine:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self._client = settings, Client(settings)
        self._known: Description | None = None
        try:
            self._slots = Slots(self._client, self._description.properties, steer=settings.steer_slots)
        except BaseException:
            self._client.close(wait=True)
            raise
        self._room = Room()

    @property
    def _description(self) -> Description:
        self._known = known = self._known or Description.fetch(self._client, self._settings)
        return known

    def facts(self) -> Facts:
        return self._description.facts

    def identity(self) -> dict[str, str | None]:
        return self._description.identity

    def tokenize(self, text: str) -> list[int]:
        check_length(len(text))
        return self._client.tokens(text, parse_special=False)

    def _checked(self, prompt: Prompt) -> Prompt:
        if prompt.images and not self.facts().vision:
            raise ImageError("This server's model cannot see images. Start llama-server with --mmproj.")
        check_length(prompt.messages.tip.weight // 4)
        return prompt

    def render(self, prompt: Prompt) -> str:
        return self._description.requests.render(self._checked(prompt))

    def count(self, prompt: Prompt) -> int | None:
        return self._description.requests.count(self._checked(prompt))

    async def _current_properties(self, known: Description, conversation: str) -> dict[str, Any]:
        """Those of the replica that will answer, which must still serve the model that the prompt was made for."""
        properties = await self._client.fetch("/props", None, conversation, dict) if known.properties else {}
        if model_of(properties) != model_of(known.properties):
            self._known = None
            raise ServerError("llama-server now serves another model. Ask again to use that one.")
        return properties

    def submit(self, task: Task, listener: Listener) -> Callable[[], None]:
        self._checked(task.prompt)
        known = self._description
        request = known.requests.request(task)
        reader = StreamReader(request, listener, logprobs=task.sampling["logprobs"], streamed=task.streamed)
        tokens = (task.input_tokens or 0) + (task.sampling["max_tokens"] or 0)
        cancelled = False

        async def attempt(body: dict[str, Any]) -> None:
            async with (
                self._room.taken(tokens),
                self._slots.placement(task, lambda: reader.counts["cached_tokens"]) as placement,
                self._client.events(request.path, body | placement, task.conversation) as events,
            ):
                async for event in events:
                    reader.feed(event)

        async def run() -> None:
            marker = media_marker(await self._current_properties(known, task.conversation))
            body = request.prompt_with(marker) | request.rules | _sampling_fields(task.sampling)
            for tries_left in reversed(range(_TRIES_FOR_ROOM)):
                try:
                    return await attempt(body)
                except PoolFull as error:
                    self._room.pool_tokens = known.slot_tokens
                    if not (tries_left and task.input_tokens and reader.start_again()):
                        raise ContextOverflowError(str(error)) from None

        def ended(future: Any) -> None:
            # On the loop's thread, like the deltas, whichever thread cancelled.
            try:
                if future.cancelled() and not cancelled:
                    raise ModelClosedError("The model was closed during this request.")
                if not future.cancelled():
                    future.result()
                reader.finish(cancelled=future.cancelled())
            except Exception as error:
                listener(error)

        async def begin() -> asyncio.Task[None]:
            (running := asyncio.create_task(run())).add_done_callback(ended)
            return running

        running = self._client.start(begin()).result()

        def cancel() -> None:
            nonlocal cancelled
            cancelled = True
            if not running.done():
                self._client.loop.call_soon_threadsafe(running.cancel)

        return cancel

    def prepare(self, likely: Callable[[], Iterable[Prompt]], conversation: str = "") -> None:
        """A server's idle time belongs to its other clients."""

    def turns_ahead(self) -> int:
        return 0

    def for_replay(self, runtime: str) -> ServerEngine:
        return self

    def close(self, *, wait: bool) -> None:
        self._client.close(wait=wait)


def _sampling_fields(sampling: Sampling) -> dict[str, Any]:
    fields = {name: value for name, value in sampling.items() if value is not None and name != "logprobs"}
    fields["logit_bias"] = [[token, bias] for token, bias in (sampling["logit_bias"] or {}).items()]
    if sampling["logprobs"] is not None:
        fields["n_probs"] = max(sampling["logprobs"], 1)
    return fields | {
        "stream": True,
        "stream_options": {"include_usage": True},
        "cache_prompt": True,
        "return_progress": True,
    }
