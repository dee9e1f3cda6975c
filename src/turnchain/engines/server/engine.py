"""Runs prompts on a llama-server."""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import PureWindowsPath
from typing import Any

from turnchain.engines.protocol import Facts, Listener, Task
from turnchain.engines.server.client import Client, NotFound
from turnchain.engines.server.requests import ChatRequests, Requests, TextRequests
from turnchain.engines.server.slots import Slots
from turnchain.engines.server.stream import StreamReader
from turnchain.engines.settings import LLAMA_CPP_SAMPLING, ServerSettings
from turnchain.errors import ImageError, ModelClosedError, ServerError, TemplateError
from turnchain.messages.canonical import digest
from turnchain.prompt.request import Prompt
from turnchain.prompt.sandbox import check_length
from turnchain.prompt.template import Templates


class ServerEngine:
    def __init__(self, settings: ServerSettings) -> None:
        self._client = Client(settings)
        try:
            self._describe(settings, properties := self._properties(settings))
        except BaseException:
            self._client.close(wait=True)
            raise
        self._slots = Slots(self._client, properties)

    def _properties(self, settings: ServerSettings) -> dict[str, Any]:
        try:
            properties = self._client.call("/props")
        except NotFound:
            return {}
        if properties.get("role") == "router" and not settings.model:
            names = [entry.get("id") for entry in self._client.call("/v1/models").get("data", [])]
            raise ServerError(f"This llama-server is a router. Choose a model with model=, one of {names}.")
        return properties

    def _describe(self, settings: ServerSettings, properties: dict[str, Any]) -> None:
        def part(value: Any, key: str, kind: Any) -> Any:
            return value[key] if isinstance(value.get(key), kind) else kind()

        defaults, source = part(properties, "default_generation_settings", dict), part(properties, "chat_template", str)
        ends = {end: part(properties, f"{end}_token", str) for end in ("bos", "eos")}
        media_marker = part(properties, "media_marker", str) or "<__media__>"
        self._requests: Requests
        try:
            templates = Templates(source, part(properties, "chat_template_tool_use", str), **ends)
            thinks, native_tools = templates.default.thinks, templates.for_tools.native_tools
            self._requests = TextRequests(self._client, templates, **ends, media_marker=media_marker)
        except (TemplateError, NotFound):
            claims = part(properties, "chat_template_caps", dict)
            thinks = False
            native_tools = bool(
                claims.get("supports_tools", "tools" in source) and claims.get("supports_tool_calls", True)
            )
            self._requests = ChatRequests(self._client, {*ends.values(), media_marker}, native_tools=native_tools)
        recommended = part(defaults, "params", dict)
        self._facts = Facts(
            context_limit=min(filter(None, [part(defaults, "n_ctx", int), settings.n_ctx]), default=None),
            sampling={
                k: round(v, 6)
                for k in LLAMA_CPP_SAMPLING
                if isinstance(v := recommended.get(k), int | float) and v >= 0
            },
            vision=bool(part(properties, "modalities", dict).get("vision")),
            thinks=thinks,
            native_tools=native_tools,
        )
        self._identity: dict[str, str | None] = {
            "engine": "server",
            "name": settings.model or PureWindowsPath(part(properties, "model_path", str)).name or None,
            "fingerprint": None,
            "template_sha256": digest(source) if source else None,
            "runtime": f"llama-server {part(properties, 'build_info', str)}".strip(),
        }

    def facts(self) -> Facts:
        return self._facts

    def identity(self) -> dict[str, str | None]:
        return self._identity

    def tokenize(self, text: str) -> list[int]:
        check_length(len(text))
        return self._client.tokens(text, parse_special=False)

    def _checked(self, prompt: Prompt) -> Prompt:
        if prompt.images and not self._facts.vision:
            raise ImageError("This server's model cannot see images. Start llama-server with --mmproj.")
        check_length(prompt.messages.tip.weight // 4)
        return prompt

    def render(self, prompt: Prompt) -> str:
        return self._requests.render(self._checked(prompt))

    def count(self, prompt: Prompt) -> int | None:
        return self._requests.count(self._checked(prompt))

    def submit(self, task: Task, listener: Listener) -> Callable[[], None]:
        self._checked(task.prompt)
        request, sampling = self._requests.request(task), task.sampling
        reader = StreamReader(request, listener, logprobs=sampling.logprobs)
        body = (
            request.prompt
            | request.rules
            | {name: value for name, value in vars(sampling).items() if value is not None}
        )
        body |= {
            "stream": True,
            "stream_options": {"include_usage": True},
            "cache_prompt": True,
            "return_progress": True,
        }
        body["logit_bias"] = [[token, bias] for token, bias in sampling.logit_bias.items()]
        if body.pop("logprobs", None) is not None:
            body["n_probs"] = max(sampling.logprobs or 0, 1)
        cancelled = False

        async def run() -> None:
            async with (
                self._slots.placement(task, lambda: reader.counts["cached_tokens"]) as placement,
                self._client.events(request.path, body | placement, task.conversation) as events,
            ):
                async for event in events:
                    reader.feed(event)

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

        async def begin() -> "asyncio.Task[None]":
            (running := asyncio.create_task(run())).add_done_callback(ended)
            return running

        running = self._client.start(begin()).result()

        def cancel() -> None:
            nonlocal cancelled
            cancelled = True
            if not running.done():
                self._client.loop.call_soon_threadsafe(running.cancel)

        return cancel

    def prepare(self, likely: Callable[[], Iterable[Prompt]]) -> None:
        """A server's idle time belongs to its other clients."""

    def close(self, *, wait: bool) -> None:
        self._client.close(wait=wait)
