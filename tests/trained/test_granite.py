"""Tool calls and structured output on a model that was trained for them, on both engines and in both frameworks."""

import datetime
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.utils.function_calling import convert_to_openai_tool
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import ChatMessage
from llama_index.core.prompts import PromptTemplate
from llama_index.core.tools import FunctionTool
from pydantic import UUID4, BaseModel, Field

from turnchain import Message, Model
from turnchain.errors import OutputError
from turnchain.langchain import ChatLlamaCpp, TrimMiddleware
from turnchain.llamaindex import LlamaCPP

pytestmark = pytest.mark.trained
TICKET = "Tom Baker here. The app crashes at login since 14 Feb 2026."


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 21 degrees and sunny in {city}."


def search_flights(
    destination: str,
    origin: str | None = None,
    date: str | None = None,
    max_price: int | None = None,
    airline: str | None = None,
) -> str:
    """Search for flights."""
    return "No flights."


class Ticket(BaseModel):
    """A support ticket."""

    name: str = Field(description="The customer's full name")
    problem: str = Field(description="What is wrong, in a few words")


class DatedTicket(Ticket):
    """A support ticket."""

    since: datetime.date = Field(description="When the problem began")


class Answer(BaseModel):
    """The weather."""

    city: str
    degrees: int


@pytest.fixture(scope="module")
def chat(granite_source):
    return ChatLlamaCpp(**granite_source, n_ctx=2048, temperature=0, max_tokens=200)


@pytest.fixture(scope="module")
def model(chat):
    return chat.core


@pytest.fixture(scope="module")
def llm(granite_source):
    return LlamaCPP(**granite_source, context_window=2048, temperature=0, max_new_tokens=200)


def arguments_in_each_framework(chat, llm, tool, question):
    (call,) = chat.bind_tools([tool]).invoke(question).tool_calls
    (selection,) = llm.get_tool_calls_from_response(llm.chat_with_tools([FunctionTool.from_defaults(tool)], question))
    return [call["args"], selection.tool_kwargs]


BADLY_ESCAPED = pytest.mark.xfail(reason="Granite goes wrong before the escape, and nothing is guessed.")


@pytest.mark.parametrize("city", ["Zürich", "Düsseldorf", "Genève", "東京", pytest.param("Malmö", marks=BADLY_ESCAPED)])
def test_a_name_with_an_escaped_letter_arrives_whole(chat, llm, city):
    found = arguments_in_each_framework(chat, llm, get_weather, f"What is the weather in {city}?")
    assert found == [{"city": city}] * 2 and chat.core.facts.native_tools


def test_it_arrives_whole_in_a_streamed_answer_too_and_replays(granite_path):
    with Model(granite_path, n_ctx=1024, temperature=0, max_tokens=60) as model:
        stream = model.stream("It is 21 degrees in Zürich.", schema=Answer)
        assert Answer.model_validate_json("".join(stream)) == Answer(city="Zürich", degrees=21)
        assert model.replay(stream.reply.receipt, stream.reply.history, schema=Answer).text == stream.reply.text


def test_no_argument_is_lost_to_the_order_of_the_keys(chat, llm):
    question = "Search flights from Rome to Oslo, with KLM, for at most 200 dollars."
    for found in arguments_in_each_framework(chat, llm, search_flights, question):
        assert found.items() >= {"origin": "Rome", "destination": "Oslo", "airline": "KLM", "max_price": 200}.items()


def test_parallel_calls(chat):
    calls = chat.bind_tools([get_weather]).invoke("What is the weather in Oslo and in Rome?").tool_calls
    assert [call["args"] for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_the_model_sees_the_schema_in_langchain(chat, method):
    assert chat.with_structured_output(Ticket, method=method).invoke(TICKET).name == "Tom Baker"


def test_the_model_sees_the_schema_in_the_core_and_in_llamaindex(model, llm):
    assert model.generate(TICKET, schema=Ticket).parsed.name == "Tom Baker"
    assert llm.structured_predict(Ticket, PromptTemplate("{text}"), text=TICKET).name == "Tom Baker"
    assert llm.as_structured_llm(Ticket).complete(TICKET).raw.name == "Tom Baker"


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_a_date_is_right_or_an_error(chat, method):
    result = chat.with_structured_output(DatedTicket, method=method, include_raw=True).invoke(TICKET)
    if result["parsed"]:
        assert result["parsed"].since == datetime.date(2026, 2, 14)
    else:
        assert isinstance(result["parsing_error"], OutputError) and "Feb" in str(result["parsing_error"])


@pytest.mark.parametrize("middleware", [[], [TrimMiddleware()]], ids=["plain", "trimmed"])
def test_an_agent_with_a_response_format_calls_and_then_answers(chat, middleware):
    agent = create_agent(chat, [get_weather], response_format=Answer, middleware=middleware)
    state = agent.invoke({"messages": ["What is the weather in Oslo?"]}, {"recursion_limit": 8})
    assert [message.type for message in state["messages"]] == ["human", "ai", "tool", "ai"]
    assert state["structured_response"] == Answer(city="Oslo", degrees=21)


async def test_a_llamaindex_agent_with_an_output_class_calls_and_then_answers(llm):
    result = await FunctionAgent(tools=[get_weather], llm=llm, output_cls=Answer).run("What is the weather in Oslo?")
    assert len(result.tool_calls) == 1 and result.structured_response == {"city": "Oslo", "degrees": 21}


def test_an_answer_after_tools_streams_once_and_replays(granite_path):
    with Model(granite_path, n_ctx=1024, temperature=0, max_tokens=100) as model:
        options = {"tools": [convert_to_openai_tool(get_weather)], "schema": Answer}
        first = model.generate("What is the weather in Oslo?", **options)
        result = Message("tool", get_weather("Oslo"), tool_call_id=first.tool_calls[0].id)
        stream = model.stream(first.history + result, **options)
        assert Answer.model_validate_json("".join(stream)) == stream.reply.parsed == Answer(city="Oslo", degrees=21)
        assert model.replay(stream.reply.receipt, stream.reply.history, **options).text == stream.reply.text


@pytest.mark.parametrize("odd", [{"type": "string", "pattern": "^(?!admin)\\w+$"}, {"$ref": "#/$defs/Gone"}])
def test_an_odd_argument_is_the_only_one_loosened(model, odd):
    parameters = {"properties": {"user": odd, "days": {"type": "integer"}}, "required": ["user", "days"]}
    tools = [{"name": "ban", "description": "Ban a user for some days.", "parameters": parameters}]
    assert model.generate("Say hello.", tools=tools).text
    assert model.generate("Ban the user tom for 3 days.", tools=tools).tool_calls[0].arguments["days"] == 3


def test_an_argument_that_fails_its_pattern_makes_the_call_invalid_everywhere(chat, llm):
    tool = {"name": "ban", "description": "Ban a user.", "parameters": {"required": ["user"]}}
    tool["parameters"]["properties"] = {"user": {"type": "string", "pattern": "^(?!admin)"}}
    bound, question = chat.bind_tools([tool]), "Ban the user admin."
    first, *rest = bound.stream(question)
    for message in (bound.invoke(question), sum(rest, first)):
        assert (message.tool_calls, message.text, message.invalid_tool_calls[0]["name"]) == ([], "", "ban")
    with pytest.raises(OutputError, match="does not match"):
        llm.get_tool_calls_from_response(llm.chat([ChatMessage(question)], tools=[tool]))


def test_sets_paths_and_uuids_give_a_validated_object(chat, model):
    class Upload(BaseModel):
        tags: set[str]
        path: Path
        id: UUID4

    text = "Upload 0b9f8c1e-3f6a-4d2b-9c7e-5a1d2e3f4a5b is stored at /data/cat.png. Its tags are cat and cute."
    wanted = Upload(tags={"cat", "cute"}, path="/data/cat.png", id="0b9f8c1e-3f6a-4d2b-9c7e-5a1d2e3f4a5b")
    assert model.generate(text, schema=Upload).parsed == chat.with_structured_output(Upload).invoke(text) == wanted
