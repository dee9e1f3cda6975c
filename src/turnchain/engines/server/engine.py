"""Runs prompts on a llama-server, which renders, counts and parses them itself."""

import asyncio
import base64
import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any

from turnchain.engines.protocol import Facts, Listener, Task
from turnchain.engines.server.client import Client, NotFound
from turnchain.engines.server.escaping import Escaper
from turnchain.engines.server.slots import Slots
from turnchain.engines.server.stream import StreamReader
from turnchain.engines.settings import LLAMA_CPP_SAMPLING, ServerSettings
from turnchain.errors import ImageError, ModelClosedError, ServerError, TemplateError
from turnchain.messages.canonical import digest
from turnchain.prompt.request import Prompt
from turnchain.prompt.reshape import IMAGE, Abilities, Record, reshape
from turnchain.prompt.sandbox import check_length
from turnchain.prompt.template import ChatTemplate

_CHAT = "/v1/chat/completions"


class ServerEngine:
    def __init__(self, settings: ServerSettings) -> None:
        self._client = Client(settings)
        try:
            self._describe(settings, properties := self._properties(settings))
        except BaseException:
            self._client.close(wait=True)
            raise
        self._slots = Slots(self._client, properties)
        self._counters = [self._count_directly, self._count_rendered]
        self._count = lru_cache(64)(self._count_body)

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
        claims = part(properties, "chat_template_caps", dict)
        native_tools = bool(claims.get("supports_tools", "tools" in source) and claims.get("supports_tool_calls", True))
        ends = {end: part(properties, f"{end}_token", str) for end in ("bos", "eos")}
        markers = {*ends.values(), part(properties, "media_marker", str) or "<__media__>"}
        try:
            template = ChatTemplate(source, **ends)
            # The server converts to typed content by itself.
            self._abilities = replace(template.abilities_with(tools=native_tools), typed_content=False)
            markers, thinks = markers | template.markers, template.thinks
        except TemplateError:
            self._abilities, thinks = Abilities(tools=native_tools), False
        self._escaper = Escaper(markers, self._pieces)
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

    def _tokens(self, text: str, **options: bool) -> list[Any]:
        tokens = self._client.call("/tokenize", {"content": text, **options}).get("tokens")
        if not isinstance(tokens, list):
            raise ServerError("llama-server's /tokenize gave no list of tokens.")
        return tokens

    def _pieces(self, text: str, special: bool) -> set[str]:
        tokens = self._tokens(text, parse_special=special, with_pieces=True)
        return {piece for token in tokens if isinstance(token, dict) and isinstance(piece := token.get("piece"), str)}

    def tokenize(self, text: str) -> list[int]:
        check_length(len(text))
        return self._tokens(text, parse_special=False)

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        """The part of a request that decides its prompt."""
        if prompt.images and not self._facts.vision:
            raise ImageError("This server's model cannot see images. Start llama-server with --mmproj.")
        check_length(prompt.messages.tip.weight // 4)
        if self._abilities.tools and prompt.tool_choice.startswith("name:"):
            # The server reads tool_choice as a string only, so a named tool is the only one it gets.
            prompt = replace(prompt, tools=[t for t in prompt.tools if t["function"]["name"] in prompt.callable_tools])
        texts: list[str] = []
        reshape(prompt, self._abilities, lambda text: texts.append(text) or text)  # type: ignore[func-returns-value]
        check_length(sum(map(len, texts)))
        self._escaper.learn(texts)
        messages, tools = reshape(prompt, self._abilities, self._escaper.escape)
        if messages[-1]["role"] == "assistant":
            # The server would continue that message instead of answering it.
            messages.append({"role": "user", "content": ""})
        body: dict[str, Any] = {"messages": [_to_wire(message, prompt.images) for message in messages]}
        if tools:
            choice = "required" if prompt.must_call else "auto"
            body |= {"tools": tools, "tool_choice": choice}
            if prompt.parallel_tool_calls is False or prompt.tool_choice.startswith("name:"):
                body["parallel_tool_calls"] = False
        elif prompt.must_call:
            body["response_format"] = _response_format(_call_schema(prompt))
        if prompt.schema is not None and not prompt.must_call:
            body["response_format"] = _response_format(prompt.schema)
        return body | ({"chat_template_kwargs": prompt.options} if prompt.options else {})

    def count(self, prompt: Prompt) -> int | None:
        return self._count(json.dumps(self._body(prompt)), prompt.date, bool(prompt.images))

    def _count_body(self, body: str, date: str, has_images: bool) -> int | None:
        for counter in self._counters[:]:
            if has_images and counter == self._count_rendered:
                break
            try:
                tokens = counter(json.loads(body))
            except NotFound:
                self._counters = [other for other in self._counters if other != counter]
                continue
            if type(tokens) is not int or tokens <= 0:
                raise ServerError("llama-server gave a token count that makes no sense.")
            return tokens
        return None

    def _count_directly(self, body: dict[str, Any]) -> Any:
        return self._client.call(f"{_CHAT}/input_tokens", body).get("input_tokens")

    def _count_rendered(self, body: dict[str, Any]) -> Any:
        """For builds that have no counting endpoint. It cannot count images."""
        text = self._client.call("/apply-template", body).get("prompt")
        return isinstance(text, str) and len(self._tokens(text, add_special=True))

    def submit(self, task: Task, listener: Listener) -> Callable[[], None]:
        prompt, sampling = task.prompt, task.sampling
        body = self._body(prompt)
        reader = StreamReader(task, digest(body), listener, generic_tools=not self._abilities.tools)
        body |= {name: value for name, value in vars(sampling).items() if value is not None}
        body |= {
            "stream": True,
            "stream_options": {"include_usage": True},
            "cache_prompt": True,
            "return_progress": True,
        }
        body["logit_bias"] = [[token, bias] for token, bias in sampling.logit_bias.items()]
        if prompt.grammar is not None:
            body["grammar"] = prompt.grammar
        cancelled = False

        async def run() -> None:
            async with (
                self._slots.placement(task, lambda: reader.counts["cached_tokens"]) as placement,
                self._client.events(_CHAT, body | placement, task.conversation) as events,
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


def _response_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _call_schema(prompt: Prompt) -> dict[str, Any]:
    """One call in the generic format, for a forced call on a template that has no tools of its own."""
    calls: list[Record] = []
    definitions: Record = {}
    for name, schema in prompt.callable_tools.items():
        definitions |= schema.get("$defs", {})
        properties = {"name": {"const": name}, "arguments": {"additionalProperties": False, **schema}}
        calls.append({"type": "object", "properties": properties, "required": list(properties)})
    return {"anyOf": calls, "$defs": definitions}


def _to_wire(record: Record, images: tuple[bytes, ...]) -> Record:
    if IMAGE in record["content"]:
        before, *_, after = record["content"].split(IMAGE)
        # llama-server tells formats apart by content, not by the declared type.
        urls = (f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in images)
        pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        texts = [[{"type": "text", "text": text}] if text else [] for text in (before, after)]
        return {**record, "content": [*texts[0], *pictures, *texts[1]]}
    for call in record.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return record
