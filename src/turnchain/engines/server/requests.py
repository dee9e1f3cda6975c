"""The two ways to put a prompt to a llama-server."""

import base64
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol

from turnchain.engines.protocol import Task
from turnchain.engines.server.client import Client, NotFound
from turnchain.engines.server.escaping import Escaper
from turnchain.errors import ServerError
from turnchain.prompt.calls import CallChecker
from turnchain.prompt.formats.declared import GENERIC
from turnchain.prompt.grammar.gbnf import to_gbnf
from turnchain.prompt.grammar.replies import ReplyGrammar
from turnchain.prompt.reader import ReplyReader
from turnchain.prompt.request import Prompt
from turnchain.prompt.reshape import IMAGE, Abilities, Record, reshape
from turnchain.prompt.sandbox import check_length
from turnchain.prompt.template import Templates
from turnchain.prompt.thinking import THINK

_IMAGE_PLACE = "<__media__>"
_ANY_MEDIA_MARKER = r"<__media_\w*>"
_CHAT = "/v1/chat/completions"


@dataclass(frozen=True, kw_only=True)
class Request:
    path: str
    prompt: dict[str, Any]
    """The fields that decide what the model reads."""
    rules: dict[str, Any]
    """The fields that hold the reply to its shape."""
    new_reader: Callable[[], ReplyReader]
    is_escaped: bool
    images: tuple[bytes, ...] = ()
    """Those that the prompt's text has places for."""

    def prompt_with(self, media_marker: str) -> dict[str, Any]:
        if not self.images:
            return self.prompt
        text = self.prompt["prompt"].replace(_IMAGE_PLACE, media_marker)
        data = [base64.b64encode(image).decode() for image in self.images]
        return {"prompt": {"prompt_string": text, "multimodal_data": data}}


class Requests(Protocol):
    def render(self, prompt: Prompt) -> str: ...

    def count(self, prompt: Prompt) -> int | None: ...

    def request(self, task: Task) -> Request: ...


class TextRequests:
    """turnchain makes the prompt and the grammar and reads the reply, exactly as it does in process."""

    def __init__(self, client: Client, templates: Templates, *, bos: str, eos: str, media_marker: str) -> None:
        self._client, self._templates = client, templates
        # Behind a load balancer, another replica may answer.
        self._media_marker = re.compile(f"{re.escape(media_marker)}|{_ANY_MEDIA_MARKER}")
        # The server puts a BOS before any text if its model wants one, so the template's own would be a second.
        self._added_bos = bos if client.tokens("", add_special=True) else ""
        markers = client.pieces("\n".join([*sorted(templates.markers), templates.reply_markup]), True)
        self._reply_tokens = sorted(piece for piece in markers if len(piece) > 2 and piece in templates.reply_markup)
        self._escaper = Escaper({bos, eos, media_marker, _IMAGE_PLACE, *markers & templates.markers}, client.pieces)
        self._count_text = lru_cache(64)(self._count_text_afresh)
        self._count_images = lru_cache(4)(self._count_images_afresh)

    def _text(self, prompt: Prompt) -> tuple[str, bool]:
        return self._escaper.escaped(lambda mark: self._templates.choose(prompt).render(prompt, mark))

    def render(self, prompt: Prompt) -> str:
        return self._templates.choose(prompt).readable(self._text(prompt)[0])

    def count(self, prompt: Prompt) -> int | None:
        text = self._count_text(self._text(prompt)[0].removeprefix(self._added_bos))
        images = self._count_images(prompt.images) if prompt.images else 0
        return None if images is None else text + images

    def _count_text_afresh(self, text: str) -> int:
        first, *others = text.split(IMAGE)
        return len(self._client.tokens(first, add_special=True)) + sum(len(self._client.tokens(t)) for t in others if t)

    def _count_images_afresh(self, images: tuple[bytes, ...]) -> int | None:
        """Only the chat endpoint counts images, so they are put in a chat whose text is then taken off."""
        body = {"messages": [_to_wire({"role": "user", "content": IMAGE * len(images)}, iter(images))]}
        if (whole := _count_chat(self._client, body)) is None:
            return None
        return whole - self._count_text(self._media_marker.sub(IMAGE, _render_chat(self._client, body)))

    def request(self, task: Task) -> Request:
        prompt, template = task.prompt, self._templates.choose(task.prompt)
        text, is_escaped = self._text(prompt)
        # The server leaves control tokens out of its reply, unless they are named.
        rules: dict[str, Any] = {"preserved_tokens": self._reply_tokens}
        grammar = template.grammar(prompt, text)
        if prompt.grammar is not None:
            rules["grammar"] = grammar.callers_own()
        elif prompt.must_call or prompt.must_match_schema:
            rules["grammar"] = to_gbnf(grammar.held())
        elif prompt.may_call:
            rules["grammar"] = to_gbnf(grammar.watching())
        # Only the server's own endpoint takes images with a finished prompt. Proxies are likelier to pass the other.
        return Request(
            path="/completion" if prompt.images else "/v1/completions",
            prompt={"prompt": text.removeprefix(self._added_bos).replace(IMAGE, _IMAGE_PLACE)},
            images=prompt.images,
            rules=rules,
            new_reader=lambda: template.reader(prompt, text, id_seed=task.id_seed),
            is_escaped=is_escaped,
        )


class ChatRequests:
    """For a server that does not show its template, or whose template only it can run. It renders and parses."""

    def __init__(self, client: Client, special: set[str], *, native_tools: bool) -> None:
        self._client, self._escaper = client, Escaper(special, client.pieces)
        self._can = Abilities(describes_tools=native_tools, writes_calls=native_tools, shows_results=native_tools)
        self._count: Callable[[str, str], int | None] = lru_cache(64)(
            lambda body, date: _count_chat(client, json.loads(body))
        )

    def _body(self, prompt: Prompt) -> tuple[dict[str, Any], bool]:
        if prompt.tool_choice.startswith("name:"):
            # The server reads tool_choice as a string only, so a named tool is the only one it gets.
            prompt = replace(prompt, tools=[t for t in prompt.tools if t["function"]["name"] in prompt.callable_tools])
        text, is_escaped = self._escaper.escaped(
            lambda mark: json.dumps(reshape(prompt, self._can, mark), ensure_ascii=False)
        )
        check_length(len(text))
        messages, tools = json.loads(text)
        if messages[-1]["role"] == "assistant":
            # The server would continue that message instead of answering it.
            messages.append({"role": "user", "content": ""})
        images = iter(prompt.images)
        body: dict[str, Any] = {"messages": [_to_wire(message, images) for message in messages]}
        if tools:
            body |= {
                "tools": tools,
                "tool_choice": "required" if prompt.must_call else "auto" if prompt.may_call else "none",
            }
            if prompt.parallel_tool_calls is False or prompt.tool_choice.startswith("name:"):
                body["parallel_tool_calls"] = False
        if prompt.must_match_schema:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": prompt.schema},
            }
        return body | ({"chat_template_kwargs": prompt.options} if prompt.options else {}), is_escaped

    def render(self, prompt: Prompt) -> str:
        return _render_chat(self._client, self._body(prompt)[0])

    def count(self, prompt: Prompt) -> int | None:
        return self._count(json.dumps(self._body(prompt)[0]), prompt.date)

    def request(self, task: Task) -> Request:
        prompt, is_generic = task.prompt, not self._can.writes_calls
        body, is_escaped = self._body(prompt)
        rules = {} if prompt.grammar is None else {"grammar": prompt.grammar}
        if is_generic and prompt.must_call:
            rules = {"grammar": to_gbnf(ReplyGrammar(prompt, GENERIC, THINK, "past thought", many_calls=False).held())}
        format = GENERIC if is_generic and prompt.callable_tools else None

        def new_reader() -> ReplyReader:
            return ReplyReader(format=format, calls=CallChecker(prompt.callable_tools, task.id_seed))

        return Request(path=_CHAT, prompt=body, rules=rules, new_reader=new_reader, is_escaped=is_escaped)


def _count_chat(client: Client, body: dict[str, Any]) -> int | None:
    try:
        tokens = client.call(f"{_CHAT}/input_tokens", body).get("input_tokens")
    except NotFound:
        return None
    if type(tokens) is not int or tokens <= 0:
        raise ServerError("llama-server gave a token count that makes no sense.")
    return tokens


def _render_chat(client: Client, body: dict[str, Any]) -> str:
    if not isinstance(text := client.call("/apply-template", body).get("prompt"), str):
        raise ServerError("llama-server's /apply-template gave no prompt.")
    return text


def _to_wire(record: Record, images: Iterator[bytes]) -> Record:
    for call in record.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    if IMAGE not in record["content"]:
        return record
    blocks: list[Record] = []
    for index, text in enumerate(record["content"].split(IMAGE)):
        if index:
            # llama-server tells formats apart by content, not by the declared type.
            url = f"data:image/png;base64,{base64.b64encode(next(images)).decode()}"
            blocks.append({"type": "image_url", "image_url": {"url": url}})
        blocks += [{"type": "text", "text": text}] if text else []
    return {**record, "content": blocks}
