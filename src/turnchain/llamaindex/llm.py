"""LlamaCPP: a LlamaIndex LLM over turnchain.Model."""

from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Literal

from llama_index.core.base.llms.generic_utils import messages_to_prompt
from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ChatResponseAsyncGen,
    ChatResponseGen,
    CompletionResponse,
    CompletionResponseAsyncGen,
    CompletionResponseGen,
    LLMMetadata,
)
from llama_index.core.constants import DEFAULT_CONTEXT_WINDOW
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection, default_completion_to_prompt
from llama_index.core.prompts import BasePromptTemplate
from llama_index.core.tools import BaseTool
from pydantic import ConfigDict, Field, PrivateAttr

from turnchain.engines.progress import Reporting
from turnchain.errors import OutputError, SettingError
from turnchain.llamaindex import requests, responses
from turnchain.messages.history import History
from turnchain.model.model import Model
from turnchain.model.options import merged, reply_reserve
from turnchain.model.rebuilt import Rebuilt
from turnchain.model.secret import Secret, revealed


class LlamaCPP(FunctionCallingLLM):
    """A llama.cpp model, in this process (`model_path`) or on a llama-server (`base_url`)."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), hide_input_in_errors=True)

    model_path: str | Path | None = None
    base_url: str | None = None
    model: str | None = Field(default=None, description="Which model a llama-server in router mode is to use.")
    api_key: Secret | None = Field(default=None, exclude=True, repr=False)
    context_window: int | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    overflow: Literal["error", "trim"] = Field(default="trim", description="Engines add text that no memory can see.")
    generate_kwargs: dict[str, Any] = Field(default_factory=dict, description="Defaults for each request.")
    model_kwargs: dict[str, Any] = Field(default_factory=dict, description="Any other keyword of turnchain.Model.")
    verbose: bool = Field(default=False, description="Print llama.cpp's log, and a line for each reply.")
    progress: Reporting = Field(default=None, exclude=True, repr=False, description="As in turnchain.Model.")
    _core: Rebuilt[Model] = PrivateAttr()

    # Hidden, so that editors and type checkers show the signature that Pydantic makes from the fields.
    if not TYPE_CHECKING:

        def __init__(self, **values: Any) -> None:
            # A serialised LLM carries its class's name.
            values.pop("class_name", None)
            super().__init__(**values)
            self._open()

    def _open(self) -> None:
        if (
            self.messages_to_prompt is not messages_to_prompt
            or self.completion_to_prompt is not default_completion_to_prompt
        ):
            raise SettingError(
                "The model's own chat template makes the prompt. Remove messages_to_prompt and its twin."
            )
        if "api_key" in self.model_kwargs:
            raise SettingError("Give api_key directly: model_kwargs appears in traces.")
        self._core = Rebuilt(self._settings(), Model(**self._settings()))

    def _settings(self) -> dict[str, Any]:
        names = ("model_path", "base_url", "model", "temperature", "seed", "progress")
        settings = {name: getattr(self, name) for name in names}
        # llama.cpp writes "the model's own window" as 0.
        settings |= {"n_ctx": self.context_window or None, "max_tokens": self.max_new_tokens}
        settings["verbose"] = self.verbose or None
        settings["api_key"] = revealed(self.api_key)
        # A copy or a serialised LLM has the default written out, so the default cannot count as a second value.
        settings["overflow"] = None if self.overflow == "trim" else self.overflow
        defaults: dict[str, Any] = {"overflow": "trim"}
        return defaults | merged(settings, self.generate_kwargs, self.model_kwargs)

    @classmethod
    def class_name(cls) -> str:
        return "turnchain_llama_cpp"

    @property
    def core(self) -> Model:
        """The Model behind it."""
        self._core = self._core.following(self._settings(), lambda: Model(**self._settings()))
        return self._core.model

    @property
    def metadata(self) -> LLMMetadata:
        # LLMMetadata has no way to say "unknown"; `core.context_limit` does.
        window = self.core.context_limit or DEFAULT_CONTEXT_WINDOW
        return LLMMetadata(
            context_window=window,
            num_output=reply_reserve(window, self.core.defaults.get("max_tokens")),
            is_chat_model=True,
            is_function_calling_model=True,
            model_name=self.model or PurePath(self.model_path or "llama-server").name,
        )

    def _get_messages(self, prompt: BasePromptTemplate, **prompt_args: Any) -> list[ChatMessage]:
        return self._formatted(prompt, prompt_args, None)

    def _formatted(self, prompt: BasePromptTemplate, prompt_args: dict[str, Any], schema: Any) -> list[ChatMessage]:
        templates, fill = getattr(prompt, "message_templates", ()), super()._get_messages

        def format(variables: dict[str, Any]) -> requests.Formatted:
            return requests.from_template(
                fill(prompt, **variables), templates, [*variables.values(), *prompt.kwargs.values()]
            )

        return (
            requests.fit_context(self.core, format, prompt_args, schema)
            if self.overflow == "trim"
            else format(prompt_args)
        )

    def _chunks(self, messages: Sequence[ChatMessage], kwargs: dict[str, Any]) -> ChatResponseGen:
        call = requests.read(messages, kwargs)
        with call.under_way(), self.core.stream(call.window, **call.options) as stream:
            yield from map(responses.Accumulator(call.turn, stream), stream)

    async def _achunks(self, messages: Sequence[ChatMessage], kwargs: dict[str, Any]) -> ChatResponseAsyncGen:
        call = requests.read(messages, kwargs)
        with call.under_way():
            async with self.core.astream(call.window, **call.options) as stream:
                accumulate = responses.Accumulator(call.turn, stream)
                async for chunk in stream:
                    yield accumulate(chunk)

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        call = requests.read(messages, kwargs)
        with call.under_way():
            return responses.whole(self.core.generate(call.window, **call.options), call.turn)

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        call = requests.read(messages, kwargs)
        with call.under_way():
            return responses.whole(await self.core.agenerate(call.window, **call.options), call.turn)

    @llm_chat_callback()
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        return self._chunks(messages, kwargs)

    @llm_chat_callback()
    async def astream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseAsyncGen:
        return self._achunks(messages, kwargs)

    # A completion is one user turn, whatever `formatted` says: text never becomes markup.

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        return responses.completion(responses.whole(self.core.generate(prompt, **requests.call_options(kwargs))))

    @llm_completion_callback()
    async def acomplete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        return responses.completion(responses.whole(await self.core.agenerate(prompt, **requests.call_options(kwargs))))

    @llm_completion_callback()
    def stream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponseGen:
        return (responses.completion(part) for part in self._chunks([ChatMessage(prompt)], kwargs))

    @llm_completion_callback()
    async def astream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponseAsyncGen:
        return (responses.completion(part) async for part in self._achunks([ChatMessage(prompt)], kwargs))

    def _prepare_chat_with_tools(
        self,
        tools: Sequence[BaseTool],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
        tool_required: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        question = [ChatMessage(user_msg) if isinstance(user_msg, str) else user_msg] if user_msg else []
        return {
            **kwargs,
            "messages": [*(chat_history or ()), *question],
            "tools": [tool.metadata.to_openai_tool(skip_length_check=True) for tool in tools],
            "tool_choice": kwargs.get("tool_choice") or ("any" if tool_required else "auto"),
            "parallel_tool_calls": allow_parallel_tool_calls,
        }

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        calls = History.of(response.message)[0].tool_calls
        # LlamaIndex has no invalid calls, and its agents would take the reply for a finished answer.
        if invalid := response.additional_kwargs.get("invalid_tool_calls"):
            reasons = " ".join(call["error"] for call in invalid)
            raise OutputError(f"The reply holds an invalid tool call. {reasons}", invalid[0]["text"])
        if error_on_no_tool_call and not calls:
            raise OutputError("The reply holds no tool call. Pass tool_required=True.", response.message.content or "")
        return [ToolSelection(tool_id=call.id, tool_name=call.name, tool_kwargs=call.arguments) for call in calls]

    def structured_predict(self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any) -> Any:
        response = self.chat(self._formatted(prompt, prompt_args, output_cls), schema=output_cls, **llm_kwargs or {})
        return output_cls.model_validate_json(response.message.content)

    def _structured_stream_call(self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any) -> Any:
        parts = self.stream_chat(
            self._formatted(prompt, prompt_args, output_cls), schema=output_cls, **llm_kwargs or {}
        )
        return map(responses.objects(output_cls), parts)

    async def _structured_astream_call(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        parts = await self.astream_chat(
            self._formatted(prompt, prompt_args, output_cls), schema=output_cls, **llm_kwargs or {}
        )
        read = responses.objects(output_cls)
        return (read(part) async for part in parts)

    async def astructured_predict(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        response = await self.achat(
            self._formatted(prompt, prompt_args, output_cls), schema=output_cls, **llm_kwargs or {}
        )
        return output_cls.model_validate_json(response.message.content)
