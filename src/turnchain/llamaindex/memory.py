"""HistoryMemory: a LlamaIndex memory that keeps a whole History and hands out a window of it."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.llms import LLM
from llama_index.core.memory import BaseMemory
from llama_index.core.utils import get_tokenizer
from pydantic import Base64Bytes, BeforeValidator, Field, PlainSerializer, PrivateAttr, TypeAdapter, model_validator

from turnchain.errors import ContextOverflowError, SettingError
from turnchain.llamaindex.ledger import Ledger, ends_turn
from turnchain.llamaindex.links import ambient, issue, link_of
from turnchain.llamaindex.llm import LlamaCPP
from turnchain.llamaindex.remembering import RecallField, SummaryField, no_writer
from turnchain.messages.history import History
from turnchain.messages.kinds import Messages
from turnchain.model.options import reply_reserve
from turnchain.trimming.edits import Edits
from turnchain.trimming.protection import Protected
from turnchain.trimming.rule import Remembering, Summary
from turnchain.trimming.trim import trim
from turnchain.trimming.window import Window

if TYPE_CHECKING:
    from turnchain.store import Store

# Room for the markup around an engine's system prompt, and for the text of its longest template.
_MARKUP_TOKENS, _TEMPLATE_TOKENS = 16, 130
# Stock synthesizers keep this much of the window empty, and raise if it is not there.
_SYNTHESIZER_PADDING = 500
_DEFAULT_BUDGET = 3000


def _open_store(url: str) -> Any:
    from turnchain.store import Store

    return Store(url)


class MemorySettings(Remembering, total=False):
    """HistoryMemory's fields describe them."""

    token_limit: int | None
    context_share: float
    step: float | None
    shorten: bool
    store: "Store | str | None"
    name: str | None


class HistoryMemory(BaseMemory):
    """Nothing is ever evicted: `history` has every message, with the text and receipt that the model gave."""

    history: History = Field(default_factory=History)
    llm: LlamaCPP | None = Field(default=None, description="Counts exactly. Without it, tiktoken's cl100k_base counts.")
    token_limit: int | None = Field(default=None, description="By default the LLM's window, less room for the reply.")
    context_share: float = Field(default=0.5, ge=0, le=1, description="The budget left to an engine that retrieves.")
    step: float | None = None
    shorten: bool = True
    recall: RecallField = Field(default=None, description="Tokens for dropped turns that bear on the question.")
    summary: SummaryField = Field(default=None, description="Tokens for a running summary of the dropped turns.")
    store: Annotated[
        Any,
        BeforeValidator(lambda store: _open_store(store) if isinstance(store, str) else store),
        PlainSerializer(lambda store: store and store.url),
    ] = None
    name: str | None = Field(default=None, description="The conversation's name in `store`.")
    pending: int | None = Field(default=None, description="How many of the last messages still await their answer.")
    _ledger: Ledger | None = PrivateAttr(default=None)

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, values: Any) -> Any:
        """The first serialised form has no `pending`, and holds the open question's images beside the history."""
        if not isinstance(values, dict) or "images" not in values:
            return values
        messages = list(History.of(values.get("history")))
        if images := TypeAdapter(tuple[Base64Bytes, ...]).validate_python(values["images"]):
            question = max(index for index, message in enumerate(messages) if message.role == "user")
            messages[question] = replace(messages[question], images=images)
        pending = sum(1 for _ in takewhile(lambda message: not ends_turn(message), reversed(messages)))
        return {**values, "history": History.raw(messages), "pending": pending}

    @classmethod
    def class_name(cls) -> str:
        return "HistoryMemory"

    @classmethod
    def from_defaults(  # type: ignore[override]
        cls, chat_history: Messages = None, llm: LLM | None = None, **settings: Unpack[MemorySettings]
    ) -> HistoryMemory:
        """`chat_history` is anything that History.of takes. With a `store`, it seeds a name that is still empty."""
        kwargs: dict[str, Any] = dict(settings)
        if unknown := kwargs.keys() - cls.model_fields.keys():
            raise SettingError(f"HistoryMemory has no setting {', '.join(sorted(unknown))}.")
        if llm is not None and not isinstance(llm, LlamaCPP):
            kwargs.setdefault("token_limit", llm.metadata.context_window - max(llm.metadata.num_output, 256))
            if isinstance(kwargs.get("summary"), int):
                kwargs["summary"] = Summary(kwargs["summary"], llm)
            llm = None
        if llm is None and kwargs.get("summary") and getattr(kwargs["summary"], "writer", None) is None:
            raise SettingError("A summary needs a model to write it. Give the memory an llm.")
        return cls(history=History.of(chat_history), llm=llm, **kwargs)

    def model_post_init(self, context: Any) -> None:
        if (self.store is None) != (self.name is None):
            raise SettingError("Give store and name together.")
        self._start()

    def _start(self) -> Ledger:
        self._ledger = ledger = Ledger(self.store, self.name, self._publish)
        ledger.start(self.history, self.pending)
        return ledger

    def _publish(self, history: History, pending: int) -> None:
        vars(self).update(history=history, pending=pending)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "history":
            self.set(value)
            return
        super().__setattr__(name, value)
        if name in ("store", "name"):
            self._ledger, self.pending = None, 0

    @property
    def ledger(self) -> Ledger:
        # A copy of a memory starts with the original's.
        is_own = self._ledger and self._ledger.publish.__self__ is self  # type: ignore[attr-defined]
        return self._ledger if self._ledger and is_own else self._start()

    @property
    def tokenizer_fn(self) -> Callable[[str], Sequence[Any]]:
        """Stock engines measure their system prompt with this, and pass the result as `initial_token_count`."""
        return self.llm.core.tokenize if self.llm else get_tokenizer()

    def current(self) -> History:
        """`history`, after catching up with the store."""
        self.ledger.catch_up()
        return self.history

    def get(self, input: str | None = None, initial_token_count: int = 0, **kwargs: Any) -> list[ChatMessage]:
        """The messages that fit. Engines that retrieve pass `input`, and are left room for their passages."""
        ambient.set(turn := self.ledger.reading(input, ambient.get()))
        try:
            return issue(turn, self._window(turn.history, input, initial_token_count))
        except ContextOverflowError:
            turn.fail()
            raise

    async def aget(self, input: str | None = None, **kwargs: Any) -> list[ChatMessage]:
        return list(await _in_a_thread(self.get, input, **kwargs))

    def remembering(self) -> Remembering:
        """`recall` and `summary`, as `trim` takes them."""
        summary = Summary(self.summary) if isinstance(self.summary, int) else self.summary
        if summary and summary.writer is None and not self.llm:
            summary = Summary(summary.tokens, no_writer)
        return {"recall": self.recall, "summary": summary}

    def _window(self, history: History, question: str | None, taken: int) -> Window:
        # Agents pass `input` too, but after they have put it. Engines that retrieve ask before.
        is_asked = _awaits_answer(history, question)
        budget = self._budget(taken, leaves_room_for_passages=question is not None and not is_asked)
        if is_asked:
            return self._trimmed(history, budget)
        # The question is not here yet, so the last turn is as droppable as any other.
        asked = history.append("user", question or "")
        try:
            return replace(self._trimmed(asked, budget), source=history, tokens=None)
        except ContextOverflowError:
            return Window(history, Edits(Protected(asked).standing.complement(len(history))))

    def _trimmed(self, history: History, budget: int) -> Window:
        return trim(history, budget, counter=self.llm, step=self.step, shorten=self.shorten, **self.remembering())

    def _budget(self, system_prompt_tokens: int, *, leaves_room_for_passages: bool) -> int:
        budget, answer = self.token_limit or _DEFAULT_BUDGET, 0
        if self.llm:
            core = self.llm.core
            budget = min(core.prompt_budget(), self.token_limit or core.prompt_budget())
            answer = reply_reserve(core.context_limit or 0, core.defaults.get("max_tokens"))
        if leaves_room_for_passages:
            # A refine step shows the model its own earlier answer as well.
            budget -= max(answer, _SYNTHESIZER_PADDING) + _TEMPLATE_TOKENS
            budget = int(budget * (1 - self.context_share))
        if system_prompt_tokens:
            budget -= system_prompt_tokens + _MARKUP_TOKENS
        return max(budget, 0)

    def get_all(self) -> list[ChatMessage]:
        """Every message, untrimmed."""
        return self.current().to_llamaindex()

    def put(self, message: ChatMessage) -> None:
        self.put_messages([message])

    def put_messages(self, messages: list[ChatMessage]) -> None:
        """Add to the turn under way. A turn joins the conversation, and the store, with its answer."""
        if messages:
            turn = self.ledger.put(list(History.raw(messages)), list(map(link_of, messages)), ambient.get())
            ambient.set(None if turn.is_over else turn)

    async def aput(self, message: ChatMessage) -> None:
        await _in_a_thread(self.put, message)

    async def aput_messages(self, messages: list[ChatMessage]) -> None:
        await _in_a_thread(self.put_messages, messages)

    def set(self, messages: Messages) -> None:
        """Replace the conversation."""
        self.ledger.replace(History.of(messages), ambient.get())

    def reset(self) -> None:
        """Empty the memory. In a store this is a rewind; `store.delete` removes the text."""
        self.set([])


def _awaits_answer(history: History, question: str | None) -> bool:
    """Whether `history` ends inside a turn, and that turn is about `question`, if one is given."""
    last_question = history.last_question
    if last_question is None or history[-1].role not in ("user", "tool"):
        return False
    return question is None or question == last_question.content


async def _in_a_thread(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Like `asyncio.to_thread`, but the turn that the method begins stays the calling task's."""
    context = copy_context()
    try:
        return await asyncio.to_thread(context.run, method, *arguments, **options)
    finally:
        ambient.set(context.get(ambient))
