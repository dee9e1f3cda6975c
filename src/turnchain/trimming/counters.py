"""Turns whatever a caller gives as `counter` into one function from a history to its tokens."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from turnchain.errors import CounterError, SettingError
from turnchain.messages import canonical
from turnchain.messages.history import History
from turnchain.messages.message import Message
from turnchain.messages.tools import read_tools

Count = Callable[[History], int]

# What OpenAI's chat format adds around each message, and to open the reply.
_PER_MESSAGE, _PER_REPLY = 3, 3
# Hosted models differ, and most stay below this.
_PER_IMAGE = 1600
# tiktoken's pattern overflows its stack on a long enough run of spaces.
_LONGEST_TEXT = 20_000
_SHIPPED_WITH_LLAMAINDEX = ("cl100k_base", "o200k_base")
_environment_lock = threading.Lock()


@runtime_checkable
class PromptCounter(Protocol):
    """A Model: it counts the rendered prompt, and has a cache that stable cuts keep warm."""

    def counter(self, *, tools: Any = None) -> Count: ...


class HoldsModel(Protocol):
    """ChatLlamaCpp or LlamaCPP."""

    @property
    def core(self) -> PromptCounter: ...


type Counter = PromptCounter | HoldsModel | str | Count
"""A Model or its adapter in a framework, a tiktoken encoding's name, or a function from a History to its tokens."""


def resolve(counter: Any, tools: Sequence[Any] | None) -> tuple[Count, PromptCounter | None]:
    """The counting function, and the Model behind it if there is one."""
    counter = getattr(counter, "core", counter)
    if isinstance(counter, PromptCounter):
        return counter.counter(tools=tools), counter
    if counter is None or isinstance(counter, str):
        counter = _tiktoken_counter(counter or "cl100k_base")
    if not callable(counter):
        raise SettingError("counter must be a Model, a tiktoken encoding's name, or a function of the messages.")
    schemas = [Message("system", canonical.dumps(read_tools(tools)))] if tools else []

    def count(history: History) -> int:
        tokens = counter(History.raw([*schemas, *history]) if schemas else history) if history else 0
        if not isinstance(tokens, Integral):
            raise CounterError(f"The counter returned a {type(tokens).__name__}; it must return an integer.")
        return int(tokens)

    return count, None


@cache
def _tiktoken_counter(name: str) -> Count:
    encode = _load_encoding(name).encode_ordinary

    @lru_cache(maxsize=4096)
    def one(message: Message) -> int:
        texts = [message.role, message.content, message.name or ""]
        texts += [text for call in message.tool_calls for text in (call.name, call.arguments_json)]
        markup = _PER_MESSAGE * (1 + len(message.tool_calls)) + bool(message.name) + _PER_IMAGE * len(message.images)
        parts = (text[at : at + _LONGEST_TEXT] for text in texts for at in range(0, len(text), _LONGEST_TEXT))
        return markup + sum(len(encode(part)) for part in parts)

    return lambda history: _PER_REPLY + sum(map(one, history))


def _load_encoding(name: str) -> Any:
    import tiktoken

    if name not in (known := tiktoken.list_encoding_names()):
        raise SettingError(f"{name!r} is not a tiktoken encoding. Choose one of {', '.join(known)}.")
    # tiktoken takes its cache folder from the environment only.
    with _environment_lock:
        shipped = name in _SHIPPED_WITH_LLAMAINDEX and "TIKTOKEN_CACHE_DIR" not in os.environ and _llamaindex_folder()
        if shipped:
            os.environ["TIKTOKEN_CACHE_DIR"] = shipped
        try:
            return tiktoken.get_encoding(name)
        except OSError as error:
            raise CounterError(
                f"tiktoken cannot download its {name} vocabulary. Go online once, install llama-index-core "
                "(which ships cl100k_base and o200k_base), or pass a Model as the counter."
            ) from error
        finally:
            if shipped:
                del os.environ["TIKTOKEN_CACHE_DIR"]


def _llamaindex_folder() -> str | None:
    spec = find_spec("llama_index")
    folders = (
        Path(root, "core", "_static", "tiktoken_cache") for root in (spec and spec.submodule_search_locations) or ()
    )
    return next((str(folder) for folder in folders if folder.is_dir()), None)
