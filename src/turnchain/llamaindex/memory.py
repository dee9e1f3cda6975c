"""HistoryMemory: a LlamaIndex memory that keeps a whole History and hands out a window of it."""

import asyncio
import base64
import threading
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from llama_index.core.base.llms.types import ChatMessage, ImageBlock
from llama_index.core.memory import BaseMemory
from llama_index.core.utils import get_tokenizer
from pydantic import BeforeValidator, Field, InstanceOf, PlainSerializer, PrivateAttr

from turnchain.errors import ContextOverflowError, SettingError
from turnchain.llamaindex import exchange
from turnchain.llamaindex.llm import LlamaCPP
from turnchain.messages import files, snapshot
from turnchain.messages.history import History
from turnchain.messages.message import Message
from turnchain.model.plan import reply_reserve
from turnchain.trimming.passages import largest
from turnchain.trimming.protection import Protected
from turnchain.trimming.trim import trim
from turnchain.trimming.window import Window

# Room for the markup around an engine's system prompt, and for the text of its longest template.
_MARKUP_TOKENS, _TEMPLATE_TOKENS = 16, 130
# Stock synthesizers keep this much of the window empty, and raise if it is not there.
_SYNTHESIZER_PADDING = 500
_changing = threading.Lock()


def _read_history(value: Any) -> History:
    if isinstance(value, dict) and "turnchain_file" in value:
        return History.at(snapshot.read_with_marks(value))
    return History.of(value)


def _open_store(url: str) -> Any:
    from turnchain.store import Store

    return Store(url)


def _write_history(history: History) -> Any:
    return files.single_document(snapshot.write_with_marks(history.tip))


class HistoryMemory(BaseMemory):
    """Nothing is ever evicted: `history` has every message, with the text and receipt that the model gave."""

    history: Annotated[InstanceOf[History], BeforeValidator(_read_history), PlainSerializer(_write_history)] = Field(
        default_factory=History
    )
    llm: LlamaCPP | None = Field(default=None, description="Counts exactly. Without it, tiktoken's cl100k_base counts.")
    token_limit: int | None = Field(default=None, description="By default the LLM's window, less room for the reply.")
    context_share: float = Field(default=0.5, ge=0, le=1, description="The budget left to an engine that retrieves.")
    step: float | None = None
    store: Annotated[
        Any,
        BeforeValidator(lambda store: _open_store(store) if isinstance(store, str) else store),
        PlainSerializer(lambda store: store and store.url),
    ] = None
    name: str | None = Field(default=None, description="The conversation's name in `store`.")
    images: list[str] = Field(default_factory=list, description="The open question's, in base64, until it is answered.")
    _exchange: exchange.Exchange = PrivateAttr(default_factory=exchange.Exchange)
    _saved: int = PrivateAttr(default=0)

    @classmethod
    def class_name(cls) -> str:
        return "HistoryMemory"

    @classmethod
    def from_defaults(cls, chat_history: Any = None, llm: Any = None, **kwargs: Any) -> "HistoryMemory":
        """`chat_history` is anything that History.of takes. With a `store`, it seeds a name that is still empty."""
        if unknown := kwargs.keys() - cls.model_fields.keys():
            raise SettingError(f"HistoryMemory has no setting {', '.join(sorted(unknown))}.")
        if llm is not None and not isinstance(llm, LlamaCPP):
            kwargs.setdefault("token_limit", llm.metadata.context_window - max(llm.metadata.num_output, 256))
            llm = None
        return cls(history=History.of(chat_history), llm=llm, **kwargs)

    def model_post_init(self, context: Any) -> None:
        if (self.store is None) != (self.name is None):
            raise SettingError("Give store and name together.")
        if self.store is not None:
            stored = self.store.load(self.name, missing_ok=True)
            self.history = stored or self.store.save(self.name, self.history)
            self._saved = len(self.history)

    @property
    def tokenizer_fn(self) -> Callable[[str], Sequence[Any]]:
        """Stock engines measure their system prompt with this, and pass the result as `initial_token_count`."""
        return self.llm.core.tokenize if self.llm else get_tokenizer()

    def current(self) -> History:
        """`history`, after catching up with the store unless a turn is under way."""
        if self.store is not None and len(self.history) == self._saved:
            self.history = self.store.load(self.name, missing_ok=True)
            self._saved = len(self.history)
        return self.history

    def get(self, input: str | None = None, initial_token_count: int = 0, **kwargs: Any) -> list[ChatMessage]:
        """The messages that fit. Engines that retrieve pass `input`, and are left room for their passages."""
        self._listen()
        window = self._window(self.current(), input, initial_token_count)
        messages = self._exchange.given = window.issue(window.history.to_llamaindex())
        if window.images:
            messages[window.history.tip.last_user - 1].blocks[:0] = [ImageBlock(image=data) for data in window.images]
        return list(messages)

    async def aget(self, input: str | None = None, **kwargs: Any) -> list[ChatMessage]:
        self._listen()
        return await asyncio.to_thread(self.get, input, **kwargs)

    def _listen(self) -> None:
        self._exchange.name = self.name
        self._exchange.answers.clear()
        exchange.current.set(self._exchange)

    def _window(self, history: History, question: str | None, taken: int) -> Window:
        core = self.llm.core if self.llm else None
        budget = self.token_limit or 3000
        if core:
            budget = min(core.prompt_budget(), self.token_limit or core.prompt_budget())
        # Agents pass `input` too, but after they have put it. Engines that retrieve ask before.
        is_asked = bool(history.tip.last_user) and history[-1].role in ("user", "tool")
        is_asked = is_asked and question in (None, history[history.tip.last_user - 1].content)
        if question is not None and not is_asked:
            # A refine step shows the model its own earlier answer as well.
            answer = reply_reserve(core.context_limit or 0, core.defaults.get("max_tokens")) if core else 0
            budget = int((budget - max(answer, _SYNTHESIZER_PADDING) - _TEMPLATE_TOKENS) * (1 - self.context_share))
        budget = max(budget - (taken and taken + _MARKUP_TOKENS), 0)
        if is_asked:
            return trim(
                Window(history, images=tuple(map(base64.b64decode, self.images))), budget, counter=core, step=self.step
            )
        # The question is not here yet, so the last turn is as droppable as any other.
        asked = history.append("user", question or "")
        try:
            window = trim(asked, budget, counter=core, step=self.step)
        except ContextOverflowError:
            return Window(history, Protected(asked).standing.complement(len(history)))
        return Window(history, window.dropped, upcoming=window.upcoming)

    def get_all(self) -> list[ChatMessage]:
        return self.current().to_llamaindex()

    def put(self, message: ChatMessage) -> None:
        if self.store is not None and message.role == "user":
            # A question that never got its answer is not stored.
            self.history = self.history[: self._saved]
            if not self._exchange.answers:
                self.current()
        self.put_messages([message])

    def put_messages(self, messages: list[ChatMessage]) -> None:
        images: list[bytes] = []
        added = [self._as_given(message) for message in History.raw(messages, images)]
        with _changing:
            self.history += added
            if any(message.role == "user" for message in added):
                self.images = [base64.b64encode(data).decode() for data in images]
        if added and added[-1].role in ("assistant", "system") and not added[-1].tool_calls:
            self._exchange.answers.clear()
            self.images = []
            if self.store is not None:
                self._save()

    def _as_given(self, message: Message) -> Message:
        if message.role == "assistant" and not message.receipt:
            for answer in reversed(self._exchange.answers):
                if answer.content.strip() == message.content.strip() and answer.tool_calls == message.tool_calls:
                    return answer
        return message

    def _save(self) -> None:
        unsaved, self.history = self.history, self.history[: self._saved]
        self.history = self.store.save(self.name, unsaved)
        self._saved = len(unsaved)

    def set(self, messages: list[ChatMessage]) -> None:
        history, self.images = History.of(messages), []
        if self.store is None:
            self.history = history
            return
        stored = self.store.load(self.name, missing_ok=True)
        shared = largest(min(len(stored), len(history)), lambda length: stored[:length] == history[:length])
        if shared < len(stored):
            self.store.rewind(self.name, shared)
        self.history, self._saved = stored[:shared] + history[shared:], shared
        self._save()

    def reset(self) -> None:
        """Empty the memory. In a store this is a rewind; `store.delete` removes the text."""
        self.set([])
