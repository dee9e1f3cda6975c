"""The options of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from turnchain.engines.sampling import Sampling
from turnchain.errors import SettingError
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
    template_options: Mapping[str, Any] | None
    overflow: Overflow | None


class Options(Defaults, total=False):
    """What `generate` and its kin take. docs/model.md describes each."""

    history: Any
    system_prompt: str | None
    profile: Profile | None
    tools: Sequence[Any] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    schema: Any
    images: Any
    conversation: str | None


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
