"""What a llama-server says of itself in /props."""

from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from turnchain.engines.protocol import Facts
from turnchain.engines.sampling import LLAMA_CPP_SAMPLING
from turnchain.engines.server.client import Client, NotFound
from turnchain.engines.server.requests import ChatRequests, Requests, TextRequests
from turnchain.engines.settings import ServerSettings
from turnchain.errors import ServerError, TemplateError
from turnchain.messages.canonical import digest
from turnchain.prompt.template import Templates


def part(value: dict[str, Any], key: str, kind: Any) -> Any:
    return value[key] if isinstance(value.get(key), kind) else kind()


def media_marker(properties: dict[str, Any]) -> str:
    """What stands for an image in a prompt. Each run of a server draws its own."""
    return str(part(properties, "media_marker", str) or "<__media__>")


def model_of(properties: dict[str, Any]) -> tuple[Any, ...]:
    """All that shows a server to have been restarted with another model."""
    name = PureWindowsPath(part(properties, "model_path", str)).name
    return name, *(properties.get(key) for key in ("model_ftype", "chat_template", "bos_token", "eos_token"))


@dataclass(frozen=True, kw_only=True)
class Description:
    properties: dict[str, Any]
    requests: Requests
    facts: Facts
    identity: dict[str, str | None]
    slot_tokens: int

    @classmethod
    def fetch(cls, client: Client, settings: ServerSettings) -> Description:
        properties = _properties(client, settings)
        defaults, source = part(properties, "default_generation_settings", dict), part(properties, "chat_template", str)
        requests, thinks, native_tools = _requests(client, properties)
        recommended = ((name, part(defaults, "params", dict).get(name)) for name in LLAMA_CPP_SAMPLING)
        facts = Facts(
            context_limit=min(filter(None, [part(defaults, "n_ctx", int), settings.n_ctx]), default=None),
            sampling={name: round(n, 6) for name, n in recommended if isinstance(n, int | float) and n >= 0},
            vision=bool(part(properties, "modalities", dict).get("vision")),
            thinks=thinks,
            native_tools=native_tools,
        )
        identity = {
            "engine": "server",
            "name": settings.model or model_of(properties)[0] or None,
            "fingerprint": None,
            "template_sha256": digest(source) if source else None,
            "runtime": f"llama-server {part(properties, 'build_info', str)}".strip(),
        }
        slot_tokens = part(defaults, "n_ctx", int)
        return cls(properties=properties, requests=requests, facts=facts, identity=identity, slot_tokens=slot_tokens)


def _properties(client: Client, settings: ServerSettings) -> dict[str, Any]:
    try:
        properties = client.call("/props")
    except NotFound:
        return {}
    if properties.get("role") == "router" and not settings.model:
        names = [entry.get("id") for entry in client.call("/v1/models").get("data", [])]
        raise ServerError(f"This llama-server is a router. Choose a model with model=, one of {names}.")
    return properties


def _requests(client: Client, properties: dict[str, Any]) -> tuple[Requests, bool, bool]:
    """How prompts are sent, whether the model thinks, and whether it has a tool format of its own."""
    source = part(properties, "chat_template", str)
    ends = {end: part(properties, f"{end}_token", str) for end in ("bos", "eos")}
    try:
        templates = Templates(source, part(properties, "chat_template_tool_use", str), **ends)
        thinks, native_tools = templates.default.thinks, templates.for_tools.native_tools
        return TextRequests(client, templates, **ends, media_marker=media_marker(properties)), thinks, native_tools
    except TemplateError, NotFound:
        claims = part(properties, "chat_template_caps", dict)
        native_tools = bool(claims.get("supports_tools", "tools" in source) and claims.get("supports_tool_calls", True))
        special = {*ends.values(), media_marker(properties)}
        return ChatRequests(client, special, native_tools=native_tools), False, native_tools
