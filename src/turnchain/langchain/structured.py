"""The three methods of with_structured_output."""

import json
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.output_parsers import JsonOutputKeyToolsParser, JsonOutputParser, PydanticOutputParser
from langchain_core.output_parsers.openai_tools import PydanticToolsParser
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.runnables import Runnable, RunnableLambda, RunnableParallel, RunnablePassthrough
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass

from turnchain.errors import OutputError, SettingError
from turnchain.langchain import errors, outputs

KEEP_INVALID = "keep_invalid_output"
"""A call argument: give back an invalid reply with its error, for `include_raw` to report, instead of raising."""
_PROBLEM = "output_error"
_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class _CheckedBy:
    """A Pydantic class as the judge of an answer that stays plain JSON, which any cache or trace can hold."""

    kind: Any

    def model_json_schema(self) -> Any:
        return self.kind.model_json_schema()

    def model_validate_json(self, text: str) -> Any:
        self.kind.model_validate_json(text)
        return json.loads(text)


def _json_schema(schema: Any) -> dict[str, Any]:
    if hasattr(schema, "model_json_schema"):
        return dict(schema.model_json_schema())
    if isinstance(schema, dict) and not schema.keys() & {"function", "parameters", "input_schema"}:
        return schema
    return convert_to_json_schema(schema)


def schema_of_format(response_format: Any) -> Any:
    """The schema in OpenAI's `response_format`, which is what create_agent binds."""
    if not isinstance(response_format, dict):
        return _json_schema(response_format)
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return response_format.get("schema", _ANY_OBJECT)
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
    raise SettingError('response_format must be a class, or have the type "text", "json_object" or "json_schema".')


def chain(llm: Runnable[Any, Any], schema: Any, method: str, *, include_raw: bool) -> Runnable[Any, Any]:
    is_class = isinstance(schema, type) and is_basemodel_subclass(schema)
    traced = {"ls_structured_output_format": {"kwargs": {"method": method}, "schema": schema}}
    parser: Runnable[Any, Any]
    if method == "function_calling":
        tool = convert_to_openai_tool(
            {"title": "answer", **_json_schema(schema)} if isinstance(schema, dict) else schema
        )
        name = tool["function"]["name"]
        llm = llm.bind(tools=[tool], tool_choice=name, **traced)
        parser = (
            PydanticToolsParser(tools=[schema], first_tool_only=True)
            if is_class
            else JsonOutputKeyToolsParser(key_name=name, first_tool_only=True)
        )
    else:
        if hasattr(schema, "model_validate_json"):
            llm = llm.bind(schema=_CheckedBy(schema), **traced)
        else:
            llm = llm.bind(schema=_ANY_OBJECT if schema is None else _json_schema(schema), **traced)
        parser = PydanticOutputParser(pydantic_object=schema) if is_class else JsonOutputParser()
    if not include_raw:
        return llm | parser
    parsed = RunnablePassthrough.assign(parsed=RunnableLambda(_valid_raw) | parser, parsing_error=_nothing)
    unparsed = RunnablePassthrough.assign(parsed=_nothing)
    return RunnableParallel(raw=llm.bind(**{KEEP_INVALID: True})) | parsed.with_fallbacks(
        [unparsed], exception_key="parsing_error"
    )


def invalid_message(error: OutputError, kwargs: dict[str, Any]) -> AIMessage:
    message = outputs.message(_kept_reply(error, kwargs))
    message.response_metadata[_PROBLEM] = str(error)
    return message


def invalid_ending(error: OutputError, kwargs: dict[str, Any]) -> ChatGenerationChunk:
    chunk = outputs.last_chunk(_kept_reply(error, kwargs))
    chunk.message.response_metadata[_PROBLEM] = str(error)
    return chunk


def _kept_reply(error: OutputError, kwargs: dict[str, Any]) -> Any:
    if not (error.reply and kwargs.get(KEEP_INVALID)):
        raise error
    return error.reply


def _valid_raw(result: dict[str, Any]) -> Any:
    if problem := result["raw"].response_metadata.get(_PROBLEM):
        raise errors.OutputError(problem, result["raw"].text)
    return result["raw"]


def _nothing(_: Any) -> None:
    return None
