"""What a message carries besides its text, and what it may hold without the thread getting stuck."""

import base64
import copy
import pickle
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from llama_index.core.llms import ChatMessage, ImageBlock, TextBlock

from tests.support import tiny
from tests.support.samples import SHOTS, chat, png, replay_all, step, texts
from turnchain import History, Message, Model, Store, assemble, pin, trim
from turnchain.errors import ImageError
from turnchain.langchain import TrimMiddleware

COPIES = {"copy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}


def marked(history):
    return [(message, message.marks()) for message in history]


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("export", ["to_langchain", "to_llamaindex"])
def test_marks_survive_either_framework_and_any_copy(model, export, way):
    history = model.generate(pin(SHOTS) + "Tell a story.", max_tokens=3, system_prompt="Be brief.").history
    assert history[0].pinned and history[-1].partial and history[-1].inputs
    assert marked(History.of(COPIES[way](getattr(history, export)()))) == marked(history)


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_of_a_cut_off_reply_is_still_partial(chat_model, llm, way):
    for message in (chat_model.invoke("Tell a story."), llm.chat([ChatMessage("Tell a story.")]).message):
        (read,) = History.of(COPIES[way](message))
        assert read.partial and read.receipt.state == "length"


def test_marks_are_not_where_llamaindex_counts_and_prints(model):
    messages = model.generate(pin(SHOTS) + "Why?").history.to_llamaindex()
    assert [message.additional_kwargs for message in messages] == [{}] * 4


def test_pins_work_in_an_agent_with_a_checkpointer(chat_model, received):
    agent = create_agent(chat_model, middleware=[TrimMiddleware()], checkpointer=InMemorySaver())
    thread = {"configurable": {"thread_id": "t"}}
    agent.invoke({"messages": (pin(SHOTS) + chat(60) + "Why?").to_langchain()}, thread)
    history = History.of(agent.invoke({"messages": ["And?"]}, thread)["messages"])
    assert received[-1].messages[:2] == SHOTS and history[-1].receipt.dropped
    assert replay_all(chat_model.core, history) == 2


def test_a_history_is_langgraph_state(model, store):
    class State(TypedDict):
        history: History

    def answer(state):
        return {"history": model.generate("Why?", history=state["history"]).history}

    serde = JsonPlusSerializer(allowed_msgpack_modules=[("turnchain.messages.history", "History")])
    graph = (
        StateGraph(State).add_node(answer).add_edge(START, "answer").compile(checkpointer=InMemorySaver(serde=serde))
    )
    thread = {"configurable": {"thread_id": "t"}}
    given = graph.invoke({"history": store.save("t", pin(SHOTS))}, thread)["history"]
    kept = graph.get_state(thread).values["history"]
    store.commit("t", kept)
    for history in (kept, store.load("t")):
        assert [(m, m.pinned, m.partial, m.receipt) for m in history] == [
            (m, m.pinned, m.partial, m.receipt) for m in given
        ]
        assert replay_all(model, history) == 1


def test_passages_stay_out_of_the_history_when_a_window_follows_one(model):
    reply = model.generate(model.fit_passages("What color are kiwis?", ["Kiwis are green."]), history=SHOTS)
    assert texts(reply.history[:3]) == [*texts(SHOTS), "What color are kiwis?"] and "context" in reply.receipt.inputs


def test_a_tools_text_blocks_stay_separate_values():
    blocks = [{"type": "text", "text": text} for text in ("12", "7", "305")]
    assert History.raw(ToolMessage(blocks, tool_call_id="c"))[0].content == "12\n7\n305"


INVALID = {"name": "add", "args": "{broken", "id": "c", "error": "Not JSON."}
FOREIGN = {
    "invalid call": (AIMessage("Said.", invalid_tool_calls=[INVALID]), "invalid_call"),
    "unanswered call": (AIMessage("Said.", tool_calls=[{"name": "add", "args": {}, "id": "c"}]), None),
    "openai search": (AIMessage([{"type": "web_search_call", "id": "w"}, "Said."]), "web_search_call"),
    "openai refusal": (AIMessage([{"type": "refusal", "refusal": "Said."}]), None),
    "anthropic": (AIMessage([{"type": "server_tool_use", "id": "s", "input": {}}, "Said."]), "server_tool_use"),
    "gemini": (AIMessage([{"type": "executable_code", "executable_code": "1"}, "Said."]), "executable_code"),
    "bedrock": (AIMessage([{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "Said."}]), None),
    "an image by its address": (HumanMessage([{"type": "image", "url": "https://x.invalid/a"}, "Said."]), "image"),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_thread_goes_on_whatever_it_holds(chat_model, store, received, kind):
    message, left_out = FOREIGN[kind]
    opening = [HumanMessage("Ask."), message]
    assert chat_model.core.generate([*opening, chat(60), "Why?"], overflow="trim").receipt.dropped
    store.save("t", [*opening, "Why?", chat_model.invoke([*opening, HumanMessage("Why?")])])
    kept = Store(store.url).load("t")
    assert marked(kept[:2]) == marked(History.of(opening)) and kept[1].content == "Said."
    assert "Said." in chat_model.core.render(kept[:3])
    assert kept[-1].receipt.adjustments == [f"left_out:1:{left_out}"] * bool(left_out)
    assert replay_all(chat_model.core, kept) == 1


def test_a_question_never_makes_the_library_open_its_image(model, tmp_path):
    (path := tmp_path / "private.png").write_bytes(png("red"))
    for question in (
        HumanMessage([{"type": "image_url", "image_url": {"url": path.as_uri()}}]),
        ChatMessage([ImageBlock(path=path)]),
    ):
        assert not History.of(question)[0].images
        with pytest.raises(ImageError, match="never opens"):
            model.generate(question)


@pytest.fixture(scope="module")
def seeing(gguf):
    with Model(gguf, mmproj_path=tiny.projector(), n_ctx=1024, max_tokens=3, temperature=0, prepare=False) as model:
        yield model


def test_an_image_stays_through_a_file_and_a_store_and_is_not_read_again(seeing, store, tmp_path, received):
    first = seeing.generate("What is this?", images=[png("red")])
    first.history.save(tmp_path / "chat.json")
    store.save("t", History.load(tmp_path / "chat.json"))
    kept = Store(store.url).load("t")
    second = seeing.generate("Is it dark?", history=kept)
    assert received[-1].images == (png("red"),) and second.receipt.input_tokens == seeing.count(kept + "Is it dark?")
    assert second.receipt.cached_tokens >= first.receipt.input_tokens - 8
    assert replay_all(seeing, store.commit("t", second.history)) == 2


def test_a_text_model_is_told_of_what_it_cannot_see(model, seeing, received):
    shot = {"type": "image", "base64": base64.b64encode(png("blue")).decode(), "mime_type": "image/png"}
    result = ToolMessage([shot, {"type": "file", "url": "https://x.invalid/a.pdf"}, "Done."], tool_call_id="c1-0")
    history = assemble(ChatMessage([ImageBlock(image=png("red")), TextBlock(text="Look.")]), step(1)[0], result)
    assert model.generate(history).receipt.adjustments == ["left_out:0:image", "left_out:2:file", "left_out:2:image"]
    assert "image" in model.render(history) and "Done." in model.render(history)
    assert seeing.generate(history).receipt.adjustments == ["left_out:2:file"]
    assert received[-1].images == (png("red"), png("blue"))


def test_an_image_is_trimmed_like_any_message(seeing):
    history = History([Message("user", "Look.", images=[png("red")]), ("assistant", "Red."), "Why?"])
    assert not seeing.trim(history, budget=seeing.count(history)).dropped
    assert seeing.trim(history, budget=seeing.count(history) - 1).dropped == [0, 1]


def test_a_million_spaces_in_an_old_message_are_trimmed_away():
    assert trim(History([" " * 10**6 + "x", ("assistant", "Hm."), "Why?"]), 100).dropped == [0, 1]
