"""What agents and a vision model leave in a store, on models that were trained for it."""

import pytest
from langchain.agents import create_agent
from llama_index.core.agent.workflow import FunctionAgent, ReActAgent

from tests.conftest import trained_model
from tests.support import trained
from tests.support.samples import STRIP, png, replay_in_a_new_process
from tests.trained.test_granite import get_weather
from turnchain import Model, Store
from turnchain.langchain import ChatLlamaCpp, TrimMiddleware
from turnchain.llamaindex import HistoryMemory, LlamaCPP

pytestmark = pytest.mark.trained
QUESTIONS = ("What is the weather in Oslo?", "What is the weather in Lima?")
SYSTEM = "You report the weather."


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "agents.db")


def check_replays(store, path):
    answers = [index for index, message in enumerate(store.load("t")) if message.role == "assistant"]
    assert replay_in_a_new_process(store.url, path) == answers and len(answers) >= 2


@pytest.mark.parametrize("middleware", [[], [TrimMiddleware()]], ids=["plain", "trimmed"])
def test_a_langchain_agents_replies_replay_from_the_store(granite_path, store, middleware):
    llm = ChatLlamaCpp(model_path=granite_path, n_ctx=2048, max_tokens=100, temperature=0)
    agent = create_agent(llm, [get_weather], system_prompt=SYSTEM, middleware=middleware)
    for question in QUESTIONS:
        history = store.load("t", missing_ok=True) + question
        store.save("t", agent.invoke({"messages": history.to_langchain()})["messages"])
    assert store.load("t")[1].tool_calls and "21" in store.load("t")[-1].content
    check_replays(store, granite_path)


@pytest.mark.parametrize("kind", [FunctionAgent, ReActAgent])
async def test_a_llamaindex_agents_replies_replay_from_the_store(granite_path, store, kind):
    llm = LlamaCPP(model_path=granite_path, context_window=2048, max_new_tokens=100, temperature=0)
    agent, memory = (
        kind(tools=[get_weather], llm=llm, system_prompt=SYSTEM),
        HistoryMemory(llm=llm, store=store, name="t"),
    )
    for question in QUESTIONS:
        result = await agent.run(question, memory=memory)
        assert str(result).strip() in store.load("t")[-1].content
    assert store.load("t")[0].content == QUESTIONS[0]
    check_replays(store, granite_path)


def test_a_follow_up_sees_the_image_without_reading_it_again(store):
    path, projector = trained_model("smolvlm"), trained.projector_path("smolvlm")
    with Model(path, mmproj_path=projector, n_ctx=2048, max_tokens=12, temperature=0) as model:
        first = model.generate("Is this a photograph?", images=[png("red", STRIP)])
        store.save("t", first.history)
        second = model.generate("What color is it?", history=Store(store.url).load("t"))
    # Each tile of an image takes 64 tokens, so none of them was read again.
    assert "red" in second.text.lower() and second.receipt.cached_tokens > first.receipt.input_tokens - 64
    store.commit("t", second.history)
    assert replay_in_a_new_process(store.url, path, "--mmproj", projector) == [1, 3]
