import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.caches import InMemoryCache
from langchain_core.exceptions import OutputParserException
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnablePassthrough
from langchain_core.tools import tool
from pydantic import ValidationError

from tests.model.test_contract import CAPITALS, QUESTIONS
from tests.model.test_local import CALL
from tests.support import upstream
from tests.support.samples import ADD, City, chat, words
from turnchain import History, Message
from turnchain.engines.local.engine import LocalEngine
from turnchain.engines.local.pool import Pool
from turnchain.errors import SettingError
from turnchain.langchain import ChatLlamaCpp, Generate, TrimMiddleware


@pytest.fixture(scope="module")
def llm(starter):
    return ChatLlamaCpp(model_path=starter, n_ctx=512, max_tokens=64, temperature=0, prepare=False)


def test_langchain_communitys_arguments_work(gguf):
    theirs = {"n_batch": 512, "f16_kv": True, "n_gpu_layers": 0, "n_threads": 1, "verbose": False, "seed": -1}
    theirs |= {"repeat_penalty": 1.5, "last_n_tokens_size": 32, "top_p": 0.5, "streaming": True, "max_tokens": 3}
    llm = ChatLlamaCpp(model_path=gguf, grammar='root ::= "yes"', model_kwargs={"flash_attn": False}, **theirs)
    assert llm.core._engine is None
    message = llm.invoke("Hi")
    assert (message.text, message.response_metadata["receipt"]["sampling"]["repeat_last_n"]) == ("yes", 32)
    for unsupported, error in (({"echo": True}, SettingError), ({"n_cxt": 5}, ValidationError)):
        with pytest.raises(error):
            ChatLlamaCpp(model_path=gguf, **unsupported)


def test_the_profile_and_the_counts_are_the_models(llm):
    assert (llm.profile["max_input_tokens"], llm.profile["image_inputs"], llm.get_num_tokens("Hello world")) == (
        448,
        False,
        2,
    )

    class Subclass(ChatLlamaCpp):
        pass

    assert Subclass(model_path=llm.model_path, profile={"max_input_tokens": 5}).profile == {"max_input_tokens": 5}


def test_a_changed_field_takes_effect_and_leaves_the_original(llm):
    core, shorter = llm.core, llm.model_copy(update={"max_tokens": 2})
    assert shorter.invoke("Tell me a story.").usage_metadata["output_tokens"] == 2 and llm.core is core


def test_two_system_messages_are_sent_as_given(llm, received):
    llm.invoke([("system", "a"), ("system", "b"), "Hi"], max_tokens=1)
    assert [m.role for m in received[0].messages] == ["system", "system", "user"]


def test_usage_comes_once_in_a_stream(llm):
    chunks = list(llm.stream("Tell me a long story.", max_tokens=5))
    (usage,) = [chunk.usage_metadata for chunk in chunks if chunk.usage_metadata]
    assert (usage["input_tokens"], usage["output_tokens"]) == (llm.core.count("Tell me a long story."), 5)
    assert sum(chunks[1:], chunks[0]).response_metadata["finish_reason"] == "length"


def test_a_batch_of_16_decodes_together(llm, monkeypatch):
    decode, widths = Pool.decode, []
    monkeypatch.setattr(Pool, "decode", lambda pool, steps, *a: widths.append(len(steps)) or decode(pool, steps, *a))
    answers = llm.batch(QUESTIONS * 4, max_tokens=24)
    assert all(capital in answer.text for capital, answer in zip([*CAPITALS.values()] * 4, answers, strict=True))
    assert max(widths) > 8


@pytest.mark.parametrize("version", ["v0", "v1"])
def test_thinking_then_two_calls_survive_as_content_blocks(gguf, script, version):
    llm = ChatLlamaCpp(model_path=gguf, n_ctx=512, output_version=version)
    script(llm.core, "<think>Two sums.</think>", *CALL, "\n", *CALL)
    llm = llm.bind_tools([ADD], parallel_tool_calls=True)
    chunks = list(llm.stream("Add."))
    for message in (sum(chunks[1:], chunks[0]), llm.invoke("Add.")):
        assert [block["type"] for block in message.content_blocks if block.get("text") != ""] == [
            "reasoning",
            "tool_call",
            "tool_call",
        ]
        assert [call["args"] for call in message.tool_calls] == [{"a": 2, "b": 9}] * 2


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_structured_output_is_whole_or_an_error(llm, method):
    assert isinstance(llm.with_structured_output(City, method=method).invoke("Describe Paris."), City)
    with pytest.raises(OutputParserException, match="cut off"):
        list(llm.with_structured_output(City, method=method, max_tokens=6).stream("Describe Paris."))


@tool
def read_page(number: int) -> str:
    """Read one page of the book."""
    return words(110, number % 100)


@wrap_model_call
def read_six_pages(request, handler):
    """A 135M model does not decide to call tools, so the loop is steered. It writes each call itself."""
    pages = sum(message.type == "tool" for message in request.state["messages"])
    return handler(request.override(tool_choice="read_page" if pages < 6 else "none"))


@pytest.mark.slow
def test_an_agent_outgrows_its_window_finishes_and_keeps_its_state(llm, received):
    agent = create_agent(llm, [read_page], system_prompt="Read.", middleware=[read_six_pages, TrimMiddleware()])
    messages = agent.invoke({"messages": ["Read page 1, then the next pages."]})["messages"]
    assert len(messages) == 14 and llm.get_num_tokens_from_messages(messages) > 512 and not messages[-1].tool_calls
    assert all([m.content for m in prompt.messages[:2]] == ["Read.", messages[0].text] for prompt in received)
    receipt = messages[-1].response_metadata["receipt"]
    assert receipt["dropped"] and receipt["messages_sha256"] == History.of([("system", "Read."), *messages[:-1]]).sha256


def test_an_agents_state_is_hashed_once_and_again_when_it_is_edited(gguf, monkeypatch):
    llm = ChatLlamaCpp(model_path=gguf, n_ctx=256, max_tokens=1, prepare=False)
    agent, messages = create_agent(llm, [], middleware=[TrimMiddleware()]), chat(200).to_langchain()
    hashed, to_json = [], Message.to_json
    monkeypatch.setattr(Message, "to_json", lambda message: hashed.append(message) or to_json(message))

    def hashed_to_ask(question):
        hashed.clear()
        messages[:] = agent.invoke({"messages": [*messages, question]})["messages"]
        count = len(hashed)
        assert messages[-1].response_metadata["receipt"]["messages_sha256"] == History(messages[:-2]).sha256
        return count

    assert hashed_to_ask("One?") > 400 and hashed_to_ask("Two?") < 100
    messages[3].content = "Edited in place."
    assert hashed_to_ask("Three?") > 400


async def test_an_agent_gives_a_structured_response(llm):
    agent = create_agent(llm, [], response_format=ProviderStrategy(City), middleware=[TrimMiddleware()])
    assert isinstance((await agent.ainvoke({"messages": ["Describe Paris."]}))["structured_response"], City)


async def test_a_thread_id_names_the_conversation_however_the_model_is_called(gguf, monkeypatch):
    keys, submit = [], LocalEngine.submit
    monkeypatch.setattr(
        LocalEngine, "submit", lambda e, task, to: keys.append(task.conversation) or submit(e, task, to)
    )
    llm, config = ChatLlamaCpp(model_path=gguf, n_ctx=256, max_tokens=1), {"configurable": {"thread_id": "ada"}}
    llm.invoke("Other", conversation="ada")
    for runnable in (llm, llm.with_retry(), llm.bind(seed=1), RunnablePassthrough() | llm):
        runnable.invoke("Hi", config), runnable.batch(["Hi"], config), list(runnable.stream("Hi", config))
        await runnable.ainvoke("Hi", config), await runnable.abatch(["Hi"], config)
        [_ async for _ in runnable.astream("Hi", config)], [_ async for _ in runnable.astream_events("Hi", config)]
    list(llm.stream_events("Hi", config, version="v3"))
    assert keys == keys[:1] * 30


def test_threads_share_langchains_reply_cache(gguf, received):
    llm = ChatLlamaCpp(model_path=gguf, n_ctx=256, max_tokens=1, cache=InMemoryCache())
    for thread in "ab":
        llm.invoke("Hi", {"configurable": {"thread_id": thread}})
    assert len(received) == 1


def test_logprobs_are_where_langchain_keeps_them(gguf):
    llm = ChatLlamaCpp(model_path=gguf, max_tokens=3, temperature=0, prepare=False)
    first, *rest = llm.stream("Hi", logprobs=True, top_logprobs=2)
    for message in (
        sum(rest, first),
        llm.invoke("Hi", logprobs=2),
        llm.model_copy(update={"logprobs": 2}).invoke("Hi"),
    ):
        entries = message.response_metadata["logprobs"]["content"]
        assert "".join(entry["token"] for entry in entries) == message.text
        assert [len(entry["top_logprobs"]) for entry in entries] == [2] * 3
    assert Generate(llm, logprobs=2).invoke("Hi").logprobs == llm.core.generate("Hi", logprobs=2).logprobs


def test_thinking_and_invalid_calls_come_back_to_the_model_through_langchain_and_a_file(gguf, script, tmp_path):
    llm = ChatLlamaCpp(model_path=gguf, chat_template=upstream.template("Qwen-Qwen3-0.6B"), max_tokens=60)
    script(llm.core, '<think>MUSING</think><tool_call>\n{"name": "erase", "arguments": {"all": true}}\n</tool_call>')
    first, *rest = llm.bind_tools([ADD]).stream("Go.")
    for message in (sum(rest, first), llm.bind_tools([ADD]).invoke("Go.")):
        (invalid,) = message.invalid_tool_calls
        History.of(["Go.", message, ToolMessage("No such tool.", tool_call_id=invalid["id"])]).save(tmp_path / "a.json")
        history = History.load(tmp_path / "a.json")
        assert not message.tool_calls and "No tool is named 'erase'" in history[1].invalid_calls[0].error
        for shape in (history, history.to_langchain(), history.to_llamaindex()):
            assert 'MUSING\n</think>\n\n<tool_call>\n{"name": "erase", "arguments": {"all": true}}' in llm.core.render(
                shape
            )
