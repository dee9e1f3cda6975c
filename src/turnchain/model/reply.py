"""What a model gives back."""

from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from turnchain.messages.history import History
from turnchain.messages.message import InvalidCall, Message, ToolCall
from turnchain.messages.receipt import Receipt, State
from turnchain.prompt.request import Logprob
from turnchain.trimming.window import Passage, Window


@dataclass(frozen=True, kw_only=True)
class Reply[Parsed = Any]:
    """An answer, with its receipt and the history that it makes longer."""

    text: str
    thinking: str
    tool_calls: tuple[ToolCall, ...]
    invalid_calls: tuple[InvalidCall, ...] = ()
    """Calls that must not be run, each with the reason."""
    state: State
    parsed: Parsed = None  # type: ignore[assignment]
    """With a schema: the Pydantic object, or the JSON value. None for a reply that calls tools instead."""
    logprobs: tuple[Logprob, ...] | None = field(default=None, repr=False)
    """With the option `logprobs`: one for each token written, thinking and markup included."""
    passages: tuple[Passage, ...] = field(default=(), repr=False)
    """The retrieved passages that the model was shown."""
    receipt: Receipt = field(repr=False)
    turn: History = field(repr=False)
    """What was answered (the question, or the latest tool results), and the answer."""
    history: History = field(repr=False)
    """The request's messages, never trimmed, and the answer."""

    @classmethod
    def of(
        cls,
        window: Window,
        answer: Message,
        *,
        thinking: str,
        parsed: Any = None,
        logprobs: tuple[Logprob, ...] | None = None,
    ) -> Reply:
        assert answer.receipt
        request = window.source
        results = list(takewhile(lambda message: message.role == "tool", reversed(request)))
        return cls(
            text=answer.content,
            thinking=thinking,
            tool_calls=answer.tool_calls,
            invalid_calls=answer.invalid_calls,
            logprobs=logprobs,
            state=answer.receipt.state,
            parsed=parsed,
            passages=window.passages,
            receipt=answer.receipt,
            turn=History([request[-1] if request[-1].role == "user" else results[::-1], answer]),
            history=request + answer,
        )

    @property
    def message(self) -> Message:
        """The answer, as the history holds it."""
        return self.history[-1]

    def to_history(self) -> History:
        return self.history

    def __str__(self) -> str:
        return self.text


class Chunk(str):
    """A piece of a streamed reply. It is its own text, so chunks print and join; the last one holds the `reply`."""

    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    invalid_calls: tuple[InvalidCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    reply: Reply | None = None

    @property
    def text(self) -> str:
        return str(self)
