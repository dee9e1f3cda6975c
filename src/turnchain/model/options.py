"""The options of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from turnchain.engines.images import Image
from turnchain.engines.sampling import Sampling
from turnchain.errors import SettingError
from turnchain.messages.kinds import Messages, Schema, Tool
from turnchain.messages.message import check_text

Overflow = Literal["error", "trim"]


@dataclass(frozen=True)
class Profile:
    """A reusable way to ask. The prefix and suffix wrap the current question only, and stay out of the history."""

    system_prompt: str = ""
    prefix: str = ""
    suffix: str = ""

    def __post_init__(self) -> None:
        for name, text in asdict(self).items():
            check_text(text, f"A profile's {name}")


class Defaults(Sampling, total=False):
    """The options that a Model may also be given, for all its requests."""

    grammar: str | None
    """GBNF text that the reply must follow."""
    template_options: Mapping[str, Any] | None
    """Variables for the chat template, such as enable_thinking."""
    overflow: Overflow | None
    """Whether a prompt that does not fit is an error, which is the default, or is trimmed."""


class Asking(Defaults, total=False):
    """All options but `tools` and `schema`, which some methods take as arguments of their own."""

    history: Messages
    """What comes before the question."""
    system_prompt: str | None
    """It stays out of the history."""
    profile: Profile | None
    """A system prompt, and text around the question."""
    tool_choice: str | None
    """One of "auto", "none" and "any", or a tool's name."""
    parallel_tool_calls: bool | None
    """Whether one reply may hold several calls."""
    images: Image | Sequence[Image] | None
    """They belong to the current question."""
    conversation: str | None
    """A name that keeps a conversation on its slot and replica of a server."""


class WithTools(Asking, total=False):
    tools: Sequence[Tool] | None
    """The tools that the model may call."""


class WithSchema(Asking, total=False):
    schema: Schema | None
    """The answer is JSON of this shape, and `reply.parsed` holds it."""


class Options(WithTools, WithSchema, total=False):
    """What `generate` and its kin take. None means the default."""


def merged(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that may be given in several places. None means not given."""
    settings: dict[str, Any] = {}
    for name, value in (item for source in sources for item in source.items() if item[1] is not None):
        if settings.setdefault(name, value) != value:
            raise SettingError(f"{name} is given twice, with different values. Keep one.")
    return settings


def logprobs_option(logprobs: bool | int | None, top_logprobs: int | None) -> int | None:
    """Our one option, for the pair that both frameworks have from OpenAI."""
    if isinstance(logprobs, bool):
        return (top_logprobs or 0) if logprobs else None
    return merged({"logprobs": logprobs}, {"logprobs": top_logprobs}).get("logprobs")


def reply_reserve(context_limit: int, max_tokens: int | None) -> int:
    return min(context_limit // 4, 1024) if max_tokens is None else max_tokens
