"""The steps that shape a prompt. Each is a core function behind a Runnable."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda, RunnableParallel
from langchain_core.runnables.base import coerce_to_runnable
from langchain_core.runnables.config import run_in_executor
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.pydantic import create_model_v2

from turnchain.errors import MessageError, SettingError
from turnchain.langchain.chat_model import ChatLlamaCpp, unwrap
from turnchain.langchain.errors import as_langchain_errors
from turnchain.langchain.value import ConversationValue
from turnchain.messages.assembly import assemble
from turnchain.messages.convert import ROLE_NAMES
from turnchain.messages.history import History
from turnchain.messages.message import Message
from turnchain.model.model import Model
from turnchain.model.options import merged
from turnchain.model.reply import Reply
from turnchain.trimming import follow_ups
from turnchain.trimming.counters import Counter
from turnchain.trimming.passages import TEMPLATE
from turnchain.trimming.rule import Drop, Recall, Summary
from turnchain.trimming.trim import trim
from turnchain.trimming.window import Window

type ChatModel = Runnable[Any, Any] | Model
"""A chat model, bare or with tools, retries or fallbacks around it."""


class key(Runnable[Mapping[str, Any], Any]):
    """The value under `name` in a chain's input. An optional key that is missing gives None."""

    def __init__(self, name: str, *, optional: bool = False) -> None:
        self.key, self.optional, self.name = name, optional, f"key<{name}>"

    def invoke(self, input: Mapping[str, Any], config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if not isinstance(input, Mapping):
            raise MessageError(f"key({self.key!r}) needs a dict as input, not {type(input).__name__}.")
        if input.get(self.key) is None and not self.optional:
            raise MessageError(f"The input has no {self.key!r} (it has {list(input)}). Add it, or pass optional=True.")
        return input.get(self.key)


class _Step(Runnable[Any, ConversationValue]):
    """Resolves its inputs (constants, keys, and concurrently the callables and Runnables), then calls `_make`."""

    def __init__(self, *inputs: Any) -> None:
        self._inputs = [
            RunnableLambda(one) if callable(one) and not isinstance(one, Runnable) else one for one in inputs
        ]
        wired = {
            str(n): one for n, one in enumerate(self._inputs) if isinstance(one, Runnable) and not isinstance(one, key)
        }
        self._wired = RunnableParallel(wired) if wired else None

    def _make(self, input: Any, *values: Any) -> Window:
        raise NotImplementedError

    def _finish(self, input: Any, results: dict[str, Any]) -> ConversationValue:
        values = [
            one.invoke(input) if isinstance(one, key) else results.get(str(n), one)
            for n, one in enumerate(self._inputs)
        ]
        with as_langchain_errors():
            return ConversationValue(window=self._make(input, *values))

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> ConversationValue:
        def run(input: Any, run_manager: Any, config: RunnableConfig) -> ConversationValue:
            return self._finish(input, self._wired.invoke(input, config) if self._wired else {})

        return self._call_with_config(run, input, config, run_type="prompt")

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> ConversationValue:
        async def run(input: Any, run_manager: Any, config: RunnableConfig) -> ConversationValue:
            results = await self._wired.ainvoke(input, config) if self._wired else {}
            return await run_in_executor(config, self._finish, input, results)

        return await self._acall_with_config(run, input, config, run_type="prompt")

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        keys = {one.key: (Any, None if one.optional else ...) for one in self._inputs if isinstance(one, key)}
        return (
            create_model_v2(self.get_name("Input"), field_definitions=keys)
            if keys
            else super().get_input_schema(config)
        )


class Assemble(_Step):
    """`assemble` over constants, keys, callables and Runnables. They land in argument order; None is skipped."""

    def _make(self, input: Any, *values: Any) -> Window:
        return Window(assemble(*values))


class Append(_Step):
    """Add one message to the input, or to `history`. `content` is a constant, a key, a callable or a Runnable."""

    def __init__(self, role: str, content: Any, *, history: Any = ..., allow_partial: bool = False) -> None:
        super().__init__(content, *([] if history is ... else [history]))
        self._role, self._allow_partial = Message(ROLE_NAMES.get(role, role)).role, allow_partial

    def _make(self, input: Any, *values: Any) -> Window:
        content, *history = values
        if not history and isinstance(input, AIMessage):
            raise MessageError(
                "`llm | Append(...)` would record an answer without its question. Use `Generate(llm) | Append(...)`."
            )
        window = Window.of(history[0] if history else input)
        if content is None:
            return window
        if len(added := assemble(content.message if isinstance(content, Reply) else content)) != 1:
            raise MessageError(
                f"Append adds one message, but its content holds {len(added)}. Use Assemble for several."
            )
        message = (
            added[0]
            if added[0].role == self._role
            else Message(
                self._role,
                added[0].content,
                partial=added[0].partial,
                images=added[0].images,
                attachments=added[0].attachments,
            )
        )
        return window.extended(History().append(message, allow_partial=self._allow_partial))


class Trim(_Step):
    """Trim to a model's window less its reply, tools included; or to `max_tokens` under any `counter`."""

    def __init__(
        self,
        llm: ChatModel | None = None,
        *,
        max_tokens: int | None = None,
        reserve: int | None = None,
        counter: Counter | None = None,
        drop: Drop = "oldest",
        protect: bool = True,
        step: float | None = None,
        tools: Sequence[Any] | None = None,
        shorten: bool = True,
        recall: int | Recall | None = None,
        summary: int | Summary | None = None,
    ) -> None:
        super().__init__()
        if isinstance(llm, int | str):
            raise SettingError(f"Trim takes a chat model, not {llm!r}. For a budget, write Trim(max_tokens=...).")
        self._core, self._options = _model_and_options(llm, tools)
        self._max_tokens, self._reserve, self._counter = max_tokens, reserve, counter
        self._rule: dict[str, Any] = {"drop": drop, "protect": protect, "step": step, "shorten": shorten}
        self._rule |= {"recall": recall, "summary": _written_by(summary, self._core or unwrap(llm)[0])}
        if self._core is None and max_tokens is None:
            raise SettingError("Trim needs turnchain's ChatLlamaCpp, or max_tokens= for any other model.")
        if reserve is not None and (max_tokens is not None or counter is not None):
            raise SettingError("reserve applies to a model's own window. Give it without max_tokens and counter.")

    def _make(self, input: Any, *values: Any) -> Window:
        if self._core and self._counter is None:
            return self._core.trim(input, self._reserve, budget=self._max_tokens, **self._rule, **self._options)
        budget = self._core.prompt_budget() if self._core and self._max_tokens is None else self._max_tokens
        return trim(input, budget or 0, counter=self._counter, tools=self._options.get("tools"), **self._rule)


class Passages(_Step):
    """Trim, and put retrieved passages (best first) before the current question, under one exact budget.

    `source` is a retriever, or any Runnable or callable from a query to documents or texts. A follow-up question is
    searched for together with its subject; `query` replaces that with your own function of the History.
    """

    def __init__(
        self,
        llm: ChatModel,
        source: Runnable[str, Any] | Callable[[str], Any],
        *,
        history_share: float = 0.5,
        template: str = TEMPLATE,
        query: Callable[[History], str] | None = None,
        recall: int | Recall | None = None,
        summary: int | Summary | None = None,
    ) -> None:
        super().__init__(RunnableLambda(partial(_queries, query), name="queries") | coerce_to_runnable(source).map())
        core, self._options = _model_and_options(llm, None)
        if core is None:
            raise SettingError("Passages needs turnchain's ChatLlamaCpp, whose window it fills.")
        self._core = core
        self._options |= {"history_share": history_share, "template": template, "recall": recall, "summary": summary}

    def _make(self, input: Any, *values: Any) -> Window:
        found = follow_ups.merged(list(map(list, values[0])), lambda item: str(getattr(item, "page_content", item)))
        return self._core.fit_passages(input, found, **self._options)


def _queries(query: Callable[[History], str] | None, input: Any) -> list[str]:
    source = Window.of(input).source
    if not source.tip.last_user:
        raise MessageError("Passages needs a question to retrieve for, but the messages hold none.")
    return [query(source)] if query else follow_ups.queries(source)


def _written_by(summary: int | Summary | None, llm: Any) -> int | Summary | None:
    if summary is None or getattr(summary, "writer", None) is not None:
        return summary
    return Summary(summary.tokens if isinstance(summary, Summary) else summary, llm)


def _model_and_options(llm: Any, tools: Sequence[Any] | None) -> tuple[Model | None, dict[str, Any]]:
    model, bound = unwrap(llm)
    given, own = ([convert_to_openai_tool(tool) for tool in some or ()] for some in (tools, bound.pop("tools", None)))
    bound |= merged({"tools": given or None}, {"tools": own or None})
    if isinstance(model, ChatLlamaCpp):
        return model.core, model.request_options({k: v for k, v in bound.items() if not k.startswith("ls_")})
    return model if isinstance(model, Model) else None, {"tools": bound.get("tools")}
