"""What the model layer asks of an engine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from turnchain.engines.sampling import Sampling
from turnchain.messages.receipt import State
from turnchain.prompt.request import Delta, Prompt


@dataclass(frozen=True, kw_only=True)
class Facts:
    context_limit: int | None
    sampling: dict[str, Any]
    """The sampling settings that the model's file or server recommends."""
    vision: bool
    thinks: bool
    native_tools: bool
    """False where the generic tool format stands in for one that the model was trained on."""


@dataclass(frozen=True, kw_only=True)
class Task:
    prompt: Prompt
    sampling: Sampling
    """With every default filled in. `max_tokens` is None only if the window is unknown."""
    input_tokens: int | None
    conversation: str
    """A hexadecimal key that is the same on every turn of one conversation."""
    named: bool
    """Whether the caller gave the conversation a name, and so means to go on with it."""
    id_seed: str
    """Differs from turn to turn, so that the ids of tool calls do too."""
    alone: bool = False
    """Whether it must get the numbers of a lone request, whatever else is running."""
    streamed: bool = True
    """If not, nobody sees a part of the reply before its end, so an engine may start it again."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    state: State
    prompt_sha256: str
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    replayable: bool
    written: str
    """The reply as the model wrote it, markup and all."""
    adjustments: tuple[str, ...] = ()
    """What the engine had to change in the prompt."""


Listener = Callable[[Delta | Outcome | BaseException], None]
"""Called on the engine's thread with each delta, and then with one outcome or one error."""


class Engine(Protocol):
    def facts(self) -> Facts: ...

    def identity(self) -> dict[str, str | None]:
        """The receipt's `model`."""

    def render(self, prompt: Prompt) -> str: ...

    def count(self, prompt: Prompt) -> int | None:
        """The tokens that the engine would evaluate, or None if it cannot tell."""

    def tokenize(self, text: str) -> list[int]: ...

    def submit(self, task: Task, listener: Listener) -> Callable[[], None]:
        """Start `task` and return a function that cancels it."""

    def prepare(self, likely: Callable[[], Iterable[Prompt]], conversation: str = "") -> None:
        """Offer prompts whose openings are worth reading during a pause. `conversation` is their task's."""

    def turns_ahead(self) -> int:
        """How many turns before a cut the pauses should start on the window behind it."""

    def for_replay(self, runtime: str) -> Engine:
        """This engine, or one beside it that has the kernels which a receipt's `runtime` names."""

    def close(self, *, wait: bool) -> None: ...


Vector = list[float]


class EmbeddingEngine(Protocol):
    def embed(self, texts: Sequence[str]) -> list[Vector | None]:
        """A vector of length 1 for each text, or None for one that is too long."""

    def close(self) -> None: ...
