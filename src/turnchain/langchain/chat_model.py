"""ChatLlamaCpp: a LangChain chat model over turnchain.Model."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, Self

from langchain_core.language_models import BaseChatModel, LangSmithParams, LanguageModelInput, ModelProfile
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import ConfigDict, PrivateAttr

from turnchain.errors import OutputError, SettingError, TurnchainError
from turnchain.langchain import outputs, structured
from turnchain.langchain.calls import Call, CallAwareChatModel, named
from turnchain.langchain.errors import as_langchain_errors
from turnchain.langchain.settings import ChatSettings
from turnchain.model.model import Model
from turnchain.model.options import logprobs_option, merged
from turnchain.model.rebuilt import Rebuilt


class ChatLlamaCpp(CallAwareChatModel, ChatSettings):
    """A llama.cpp model, in this process (`model_path`) or on a llama-server (`base_url`)."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), hide_input_in_errors=True)

    streaming: bool = False
    """Whether `invoke` also sends each token to the callbacks."""
    _core: Rebuilt[Model] = PrivateAttr()

    # Hidden, so that editors and type checkers show the signature that Pydantic makes from the fields.
    if not TYPE_CHECKING:

        def __init__(self, **values: Any) -> None:
            super().__init__(**self.without_fixed(values))
            self._core = Rebuilt(self._fields(), self.make_model())

    @property
    def core(self) -> Model:
        """The Model behind it."""
        self._core = self._core.following(self._fields(), self.make_model)
        return self._core.model

    def for_call(self, call: Call) -> Self:
        # A changed field must rebuild the model here, once, and not in each call's copy.
        self._core = self._core.following(self._fields(), self.make_model)
        return super().for_call(call)

    def _fields(self) -> list[Any]:
        fields = vars(self) | {"grammar": getattr(self.grammar, "_grammar", self.grammar)}
        return [fields[name] for name in (*ChatSettings.model_fields, "verbose")]

    @property
    def _llm_type(self) -> str:
        return "turnchain-llama-cpp"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return self.model_dump(include=set(ChatSettings.model_fields), exclude_none=True)

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        params = super()._get_ls_params(stop=stop or self.stop, **kwargs)
        params.setdefault("ls_model_name", PurePath(self.model_path or "llama-server").name)
        return params

    def _resolve_model_profile(self) -> ModelProfile | None:
        try:
            facts = self.core.facts
        except TurnchainError, AttributeError:  # During construction there is no core yet.
            return None
        profile = ModelProfile(
            text_inputs=True,
            text_outputs=True,
            image_inputs=facts.vision,
            image_url_inputs=False,
            reasoning_output=facts.thinks,
            tool_calling=True,
            tool_choice=True,
            structured_output=True,
            temperature=True,
        )
        if facts.context_limit:
            profile["max_input_tokens"] = self.core.prompt_budget()
            profile["max_output_tokens"] = self.core.defaults.get("max_tokens", facts.context_limit)
        return profile

    def get_token_ids(self, text: str) -> list[int]:
        return self.core.tokenize(text)

    def get_num_tokens_from_messages(self, messages: list[BaseMessage], tools: Sequence[Any] | None = None) -> int:
        return self.core.count(messages, [convert_to_openai_tool(tool) for tool in tools or ()])

    def request_options(self, kwargs: dict[str, Any], stop: list[str] | None = None) -> dict[str, Any]:
        """The Model's options for LangChain's call arguments."""
        options = {name: value for name, value in kwargs.items() if name not in ("stream", structured.KEEP_INVALID)}
        options["logprobs"] = logprobs_option(options.get("logprobs"), options.pop("top_logprobs", None))
        options = merged(options, {"stop": stop or None})
        options["tools"] = [convert_to_openai_tool(tool) for tool in options.get("tools") or ()]
        choice = options.get("tool_choice")
        if isinstance(choice, dict):
            options["tool_choice"] = choice.get("function", choice).get("name") or choice.get("type")
        elif isinstance(choice, bool):
            options["tool_choice"] = "any" if choice else None
        if (response_format := options.pop("response_format", None)) is not None:
            options = merged(options, {"schema": structured.schema_of_format(response_format)})
        return options

    def _options(self, stop: list[str] | None, kwargs: dict[str, Any]) -> Any:
        return self.request_options(named(kwargs), stop)

    def _generate(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        with as_langchain_errors():
            window = self._call.window_for(messages)
            try:
                message = outputs.message(self.core.generate(window, **self._options(stop, kwargs)))
            except OutputError as error:
                message = structured.invalid_message(error, kwargs)
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        with as_langchain_errors():
            window = self._call.window_for(messages)
            try:
                message = outputs.message(await self.core.agenerate(window, **self._options(stop, kwargs)))
            except OutputError as error:
                message = structured.invalid_message(error, kwargs)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        with (
            as_langchain_errors(),
            self.core.stream(self._call.window_for(messages), **self._options(stop, kwargs)) as stream,
        ):
            if self._call.stop:
                self._call.stop.watch(stream)
            convert = outputs.ChunkConverter(self.output_version)
            try:
                for chunk in stream:
                    yield from convert(chunk)
            except OutputError as error:
                yield structured.invalid_ending(error, kwargs)

    async def _astream(
        self, messages: list[BaseMessage], stop: list[str] | None = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        with as_langchain_errors():
            async with self.core.astream(self._call.window_for(messages), **self._options(stop, kwargs)) as stream:
                if self._call.stop:
                    self._call.stop.watch(stream)
                convert = outputs.ChunkConverter(self.output_version)
                try:
                    async for chunk in stream:
                        for converted in convert(chunk):
                            yield converted
                except OutputError as error:
                    yield structured.invalid_ending(error, kwargs)

    def batch(self, inputs: list[Any], config: Any = None, **kwargs: Any) -> list[AIMessage]:
        return super().batch(inputs, widened(config, self.core.settings.parallel), **kwargs)

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """`strict` changes nothing: a call that does not match its schema is always among `invalid_tool_calls`."""
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], tool_choice=tool_choice, **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        include_raw: bool = False,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        if method not in ("json_schema", "function_calling", "json_mode") or (schema is None and method != "json_mode"):
            raise SettingError('method is "json_schema" or "function_calling" with a schema, or "json_mode".')
        return structured.chain(self.bind(**kwargs), schema, method, include_raw=include_raw)


class _LazyProfile:
    """LangChain resolves `profile` on construction, which here would load the vocabulary or call the server."""

    def __get__(self, llm: ChatLlamaCpp | None, owner: type) -> ModelProfile | None:
        if llm is None:
            raise AttributeError("profile")
        return vars(llm).get("profile") or llm._resolve_model_profile()

    def __set__(self, llm: ChatLlamaCpp, profile: ModelProfile | None) -> None:
        vars(llm)["profile"] = profile


ChatLlamaCpp.profile = _LazyProfile()  # type: ignore[assignment]


def widened(config: RunnableConfig | Sequence[RunnableConfig] | None, width: int) -> Any:
    """LangChain's thread pool is sized by the cores, which is too few callers to fill the engine's batch."""
    if isinstance(config, Sequence):
        return [widened(one, width) for one in config]
    return {**(config or {}), "max_concurrency": ensure_config(config).get("max_concurrency") or width}


def unwrap(llm: Any) -> tuple[Any, dict[str, Any]]:
    """The chat model inside bindings, retries, fallbacks and structured output, and the arguments bound to it."""
    kwargs: dict[str, Any] = {}
    while isinstance(llm, Runnable) and not isinstance(llm, BaseChatModel):
        parts = vars(llm)
        kwargs = parts.get("kwargs", {}) | kwargs
        inner = [parts.get(name) for name in ("bound", "runnable", "default", "first")]
        if not (llm := next(filter(None, inner), parts.get("steps__", {}).get("raw"))):
            raise SettingError("This Runnable holds no chat model. Give the model itself, or one with bound tools.")
    return llm, kwargs
