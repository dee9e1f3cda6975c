"""Every error and warning that turnchain raises."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class TurnchainError(Exception):
    """The base of all turnchain errors."""


class MessageError(TurnchainError, ValueError):
    """An input cannot be read as messages, or breaks a rule of histories."""


class SystemPromptError(MessageError):
    """A second system prompt, or one that does not come first."""


class PartialReplyError(MessageError):
    """A cut-off reply was about to pass for a whole one."""


class SnapshotError(TurnchainError, ValueError):
    """A snapshot, saved conversation or receipt is malformed."""


class LimitError(TurnchainError, ValueError):
    """An input is past one of the stated limits."""


class SettingError(TurnchainError, ValueError):
    """A setting has a value that cannot be used."""


# Not a ValueError: LlamaIndex's synthesizers swallow those, and answer "Empty Response".
class ContextOverflowError(TurnchainError):
    """A request does not fit. `parts` holds the tokens of each thing that had to stay."""

    def __init__(self, message: str, parts: Mapping[str, int] | None = None) -> None:
        super().__init__(message)
        self.parts = dict(parts or {})


class CounterError(TurnchainError):
    """A token counter cannot be loaded, or cannot tell the count."""


class TemplateError(TurnchainError):
    """A chat template is missing, broken, or refuses the conversation."""


class TemplateTimeoutError(TemplateError):
    """A chat template ran past its time limit."""


class ImageError(TurnchainError, ValueError):
    """An image cannot be read, or the model cannot see."""


class OutputError(TurnchainError, ValueError):
    """Structured output was cut off or does not match its schema. `text` is what the model wrote.

    `reply` is the whole Reply, where there is one.
    """

    def __init__(self, message: str, text: str = "", reply: Any = None) -> None:
        super().__init__(message)
        self.text, self.reply = text, reply


class ReplayError(TurnchainError):
    """A replay's input, or its result, differs from the receipt."""


class EngineError(TurnchainError):
    """The engine failed while it ran a request."""


class ModelLoadError(EngineError):
    """A model file is missing or cannot be loaded."""


class ModelClosedError(EngineError):
    """The model was used after `close()`."""


class ServerError(EngineError):
    """llama-server refused a request or gave an answer that makes no sense."""


class ServerUnavailableError(ServerError):
    """llama-server is unreachable, still loading, or went away mid-reply."""


class ServerTimeoutError(ServerError, TimeoutError):
    """llama-server stayed silent for longer than the timeout."""


class ServerAuthError(ServerError):
    """llama-server rejected the API key."""


class StoreError(TurnchainError):
    """The conversation store failed."""


class ConflictError(StoreError):
    """A save does not extend the stored conversation. `history` is the one that was refused."""

    def __init__(self, message: str, history: object = None) -> None:
        super().__init__(message)
        self.history = history


class UnknownConversationError(StoreError, LookupError):
    """The store holds no conversation with that name or hash."""


class IntegrityError(TurnchainError):
    """Saved messages do not match their hashes."""


class EditedFileError(SnapshotError, IntegrityError):
    """A saved file's messages do not match the hash that was saved with them."""


class MissingExtraError(TurnchainError, ImportError):
    """An optional dependency is not installed."""


class ConversationWarning(UserWarning):
    """A conversation is valid, but is probably wired wrongly."""


class GpuWarning(UserWarning):
    """A GPU was asked for, and llama.cpp has none."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the command that fixes it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs the '{extra}' extra ({error.name} is missing). "
            f'In a clone of turnchain, run: pip install ".[{extra}]"'
        ) from error
