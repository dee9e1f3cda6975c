"""Which turn a memory files each message under."""

import asyncio
import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.chat_engine import SimpleChatEngine
from llama_index.core.llms import ChatMessage
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent, JsonSerializer

from tests.llamaindex.test_llamaindex import ENGINES, Fixed, ask
from tests.support.samples import SHOTS, chat, png, replay_all, texts, words
from turnchain import History, Store
from turnchain.errors import ConflictError, ContextOverflowError, ConversationWarning
from turnchain.llamaindex import FittedChatEngine, HistoryMemory, LlamaCPP

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(params=["stored", "unstored"])
def memory(request, llm, store):
    return HistoryMemory.from_defaults(SHOTS, llm, **{"store": store, "name": "t"} if request.param == "stored" else {})


def answer(text):
    return ChatMessage(text, role="assistant")


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("way", ["chat", "astream"])
async def test_every_engines_replies_replay_from_the_store_alone(llm, store, name, way):
    memory = HistoryMemory.from_defaults(llm=llm, store=store, name="t")
    engine = ENGINES[name](Fixed("Kiwis are green."), llm=llm, memory=memory)
    for question in ("One?", "Two?"):
        await ask(engine, question, way)
    kept = Store(store.url).load("t")
    assert texts(kept[::2]) == ["One?", "Two?"] and replay_all(llm.core, kept) == 2


@pytest.mark.parametrize("name", ENGINES)
async def test_overlapping_turns_are_each_whole_or_refused(llm, memory, name):
    engine = ENGINES[name](Fixed("Kiwis are green."), llm=llm, memory=memory)
    questions = ["What is the capital of France?", "Name a fruit.", "Count to three."]
    results = await asyncio.gather(*map(engine.achat, questions), return_exceptions=True)
    pairs = {q: r.response.strip() for q, r in zip(questions, results, strict=True) if not isinstance(r, ConflictError)}
    kept = memory.current()[2:]
    assert dict(zip(texts(kept[::2]), map(str.strip, texts(kept[1::2])), strict=True)) == pairs
    assert len(kept) == 2 * len(pairs) and len(pairs) >= (1 if memory.store else 3)
    assert replay_all(llm.core, memory.history) == len(pairs)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_two_questions_and_one_answer_are_all_kept(memory, elsewhere):
    for message in (ChatMessage("One?"), ChatMessage("Two?"), answer("Both.")):
        with ThreadPoolExecutor(1) as other:
            other.submit(memory.put, message).result() if elsewhere else memory.put(message)
    assert texts(memory.current()[2:]) == ["One?", "Two?", "Both."] and not memory.pending


def test_an_unrelated_call_with_the_same_answer_lends_no_receipt(llm, memory):
    memory.put(ChatMessage("Why?")), memory.get()
    memory.put(answer(llm.complete("Something else.").text))
    assert memory.history[-1].receipt is None


def test_a_refused_question_does_not_push_out_the_history(llm, memory, received):
    engine = SimpleChatEngine.from_defaults(llm=llm, memory=memory)
    with pytest.raises(ContextOverflowError):
        engine.chat(words(2000))
    engine.chat("Why?")
    assert received[-1].messages == SHOTS + "Why?" == memory.history[:-1]


def test_a_failed_call_can_be_tried_again(llm, memory):
    memory.put(ChatMessage("Why?"))
    with pytest.raises(ContextOverflowError):
        llm.chat(memory.get(), max_tokens=1020)
    memory.put(llm.chat(memory.get()).message)
    assert memory.history[:3] == SHOTS + "Why?" and replay_all(llm.core, memory.history) == 1


def test_a_summary_may_replace_the_conversation_but_a_reset_elsewhere_refuses_an_answer(llm, memory):
    summary = llm.chat([*memory.get(), ChatMessage("Sum up.")]).message
    memory.reset(), memory.put(summary), memory.put(ChatMessage("Why?"))
    assert texts(memory.history) == [summary.content, "Why?"]
    with pytest.warns(ConversationWarning, match="replies but no questions"):
        late = llm.chat(memory.get()).message
    with ThreadPoolExecutor(1) as other:
        other.submit(memory.reset).result()
    with pytest.raises(ConflictError):
        memory.put(late)
    assert memory.get_all() == []


RESTORES = {
    "json": lambda memory: partial(HistoryMemory.from_json, memory.to_json()),
    "pickle": lambda memory: partial(pickle.loads, pickle.dumps(memory)),
    "copy": lambda memory: partial(copy.copy, copy.deepcopy(memory)),
}


@pytest.mark.parametrize("way", RESTORES)
def test_a_restored_memory_keeps_its_open_question(memory, way):
    memory.put(ChatMessage("Why?"))
    restored = RESTORES[way](memory)()
    assert History.of(restored.get()) == SHOTS + "Why?"
    restored.put(answer("So."))
    assert texts(restored.current()[2:]) == ["Why?", "So."]


@pytest.mark.parametrize("way", RESTORES)
def test_a_restored_memory_never_writes_deleted_text_back(llm, store, way):
    memory = HistoryMemory.from_defaults(SHOTS, llm, store=store, name="t")
    memory.put(ChatMessage("Why?"))
    restore = RESTORES[way](memory)
    store.delete("t")
    restored = restore()
    assert restored.get_all() == [] and store.list() == []
    with pytest.raises(ConflictError):
        restored.put(answer("So."))
    SimpleChatEngine.from_defaults(llm=llm, memory=restored).chat("Anew?")
    assert texts(store.load("t")[::2]) == ["Anew?"]


async def test_an_agent_that_is_restored_in_mid_turn_stores_its_question(starter, store):
    async def confirm(ctx: Context) -> str:
        """Ask the user."""
        return (await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="Sure?"), "confirm")).response

    llm = LlamaCPP(model_path=starter, context_window=1024, max_new_tokens=40, temperature=0)
    agent = FunctionAgent(tools=[confirm], llm=llm, initial_tool_choice="confirm", streaming=False)
    handler = agent.run("Go on.", memory=HistoryMemory.from_defaults(SHOTS, llm, store=store, name="t"))
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            break
    saved = json.dumps(handler.ctx.to_dict(JsonSerializer()))
    await handler.cancel_run()
    handler = agent.run(ctx=Context.from_dict(agent, json.loads(saved), JsonSerializer()))
    handler.ctx.send_event(HumanResponseEvent(response="Yes."))
    await handler
    kept = Store(store.url).load("t")
    assert (kept[2].content, kept[3].tool_calls[0].name, kept[4].content) == ("Go on.", "confirm", "Yes.")
    assert replay_all(llm.core, kept) >= 2


async def test_a_fitted_stream_that_is_left_early_keeps_a_partial_turn(llm, memory):
    endless = llm.model_copy(update={"max_new_tokens": 400, "generate_kwargs": {"logit_bias": {0: -99, 2: -99}}})
    engine = FittedChatEngine.from_defaults(Fixed("Kiwis are green."), llm=endless, memory=memory)
    for first in (response := engine.stream_chat("One?")).response_gen:  # noqa: B007
        break
    assert memory.history[-1].content.startswith(first) and response.metadata["receipt"]["state"] == "cancelled"
    async for _ in (await engine.astream_chat("Two?")).async_response_gen():
        break
    (response := engine.stream_chat("Three?")).cancel()
    list(response.response_gen)
    kept = memory.current()[2:]
    assert texts(kept[::2]) == ["One?", "Two?", "Three?"] and all(message.partial for message in kept[1::2])
    assert all(message.receipt.output_tokens < 100 for message in kept[1::2])


def test_a_memory_in_its_first_serialised_form_opens_whole(store):
    written = json.loads((DATA / "memory_v1.json").read_text(encoding="utf-8"))
    saved = History.load(DATA / "saved_v1.json")
    store.save("t", saved)
    for place in ({}, {"store": store.url, "name": "t"}):
        memory = HistoryMemory.from_dict(written | place)
        assert [(m, m.marks()) for m in memory.history[:-1]] == [(m, m.marks()) for m in saved]
        assert (memory.history[-1].content, memory.history[-1].images) == ("What is this?", (png("red"),))
        memory.put(answer("Red."))
    assert store.load("t") == memory.history and len(memory.history) == len(saved) + 2
    store.delete("t")
    assert HistoryMemory.from_dict(written | place).history == History() and store.list() == []


def test_assigning_a_history_replaces_it(memory):
    memory.history = chat(2)
    assert History.of(memory.get()) == chat(2)
