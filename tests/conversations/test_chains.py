"""Load to Save, and stopping a stream on the way."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.prompts import ChatPromptTemplate, MessagesPlaceholder

from tests.support.samples import ADD, SHOTS, City, chat, replay_all, replay_in_a_new_process, texts, words
from turnchain import History, Message, Model, Store, assemble, pin
from turnchain.engines.local.sampler import Sampler
from turnchain.errors import ConflictError, SettingError
from turnchain.langchain import Append, Assemble, ChatLlamaCpp, Generate, Load, Passages, Save, Trim, key
from turnchain.llamaindex import LlamaCPP

THREAD = {"configurable": {"thread_id": "t"}}
PROMPT = Assemble(("system", "Be brief."), pin(SHOTS), key("history"), key("question"))
OK = History(["Ready?", ("assistant", "OK")])


def test_a_draft_and_its_refinement_are_stored_together_and_replay(chat_model, store, gguf):
    draft = Load(store) | PROMPT | Passages(chat_model, lambda _: ["Kiwis are green."]) | Generate(chat_model)
    chain = draft | Append("user", "Shorter.") | Generate(chat_model) | Save(store)
    chain.invoke({"question": "One?"}, THREAD), chain.invoke({"question": "Two?"}, THREAD)
    assert texts(store.load("t")[::2]) == ["One?", "Shorter.", "Two?", "Shorter."]
    assert replay_in_a_new_process(store.url, gguf) == [1, 3, 5, 7]


def test_a_tool_step_is_stored_with_its_question(starter, store):
    chat_model = ChatLlamaCpp(model_path=starter, max_tokens=6, temperature=0)

    def run_tool(reply):
        return reply.history + Message("tool", "11", tool_call_id=reply.tool_calls[0].id)

    call = Generate(chat_model.bind_tools([ADD], tool_choice="add"), max_tokens=60)
    (Load(store) | PROMPT | call | run_tool | Generate(chat_model) | Save(store)).invoke(
        {"question": "Add 2 and 9."}, THREAD
    )
    kept = Store(store.url).load("t")
    assert [message.role for message in kept] == ["user", "assistant", "tool", "assistant"]
    assert replay_all(chat_model.core, kept) == 2


def test_a_chain_may_save_twice_and_pin_its_examples_after_the_history(chat_model, store):
    prompt = Assemble(key("history"), pin(SHOTS), key("question"))
    step = Generate(chat_model) | Save(store)
    (Load(store) | prompt | step).invoke({"question": "One?"}, THREAD)
    (Load(store) | PROMPT | step | Append("user", "Shorter.") | step).invoke({"question": "Two?"}, THREAD)
    assert texts(store.load("t")[::2]) == ["One?", "Two?", "Shorter."]
    assert replay_all(chat_model.core, Store(store.url).load("t")) == 3


def through_a_template(values):
    template = ChatPromptTemplate([("system", "Be brief."), MessagesPlaceholder("history"), ("user", "{question}")])
    return template.invoke({**values, "history": values["history"].to_langchain()})


MEANWHILE = {
    "a turn that ends alike": lambda store: store.append("t", ["Sure?", ("assistant", "OK")]),
    "a rewind": lambda store: store.rewind("t", -2),
    "a delete": lambda store: store.delete("t"),
}


@pytest.mark.parametrize("prompt", [PROMPT, through_a_template], ids=["assemble", "template"])
@pytest.mark.parametrize("change", MEANWHILE)
def test_a_change_between_load_and_save_is_a_conflict(chat_model, store, change, prompt):
    answer = Load(store) | prompt | Generate(chat_model)
    (answer | Save(store)).invoke({"question": "One?"}, THREAD)
    store.append("t", OK)
    reply = answer.invoke({"question": "Two?"}, THREAD)
    MEANWHILE[change](store)
    before = store.list()
    with pytest.raises(ConflictError):
        Save(store).invoke(reply, THREAD)
    assert store.list() == before


def test_a_history_that_went_through_a_template_is_stored_and_replays(chat_model, store):
    chain = Load(store) | through_a_template | Generate(chat_model) | Save(store)
    chain.invoke({"question": "One?"}, THREAD), chain.invoke({"question": "Two?"}, THREAD)
    assert texts(store.load("t")[::2]) == ["One?", "Two?"] and replay_all(chat_model.core, store.load("t")) == 2


def test_two_histories_with_one_window_do_not_share_a_cached_receipt(chat_model):
    cached = chat_model.model_copy(update={"cache": InMemoryCache()})
    chain = Trim(cached, max_tokens=60) | Generate(cached)
    histories = [chat(1, 200, seed) + "Why?" for seed in (1, 2, 1)]
    receipts = [chain.invoke(history).receipt for history in histories]
    assert [receipt.messages_sha256 for receipt in receipts] == [history[:-1].sha256 for history in histories]
    assert receipts[0] == receipts[2]


def test_two_values_for_one_setting_are_an_error(gguf, chat_model):
    for attempt in (
        lambda: ChatLlamaCpp(model_path=gguf, temperature=0, model_kwargs={"temperature": 1}),
        lambda: LlamaCPP(model_path=gguf, max_new_tokens=4, generate_kwargs={"max_tokens": 5}),
        lambda: chat_model.invoke("Hi", response_format={"type": "json_object"}, schema={"type": "array"}),
        lambda: chat_model.invoke("Hi", logprobs=2, top_logprobs=3),
    ):
        with pytest.raises(SettingError, match="twice"):
            attempt()
    with pytest.raises(SettingError, match="Unknown option adjustments"):
        chat_model.core.generate("Hi", adjustments=["folded_system"])


def test_mistyped_values_are_setting_errors_and_change_nothing(store, model):
    store.save("t", SHOTS)
    for attempt in (
        lambda: store.rewind("t", 2.5),
        lambda: Store(""),
        lambda: model.generate("Hi", stop=5),
        lambda: Model(base_url="http://127.0.0.1:99999"),
        lambda: Store("postgresql://127.0.0.1:port/db"),
    ):
        with pytest.raises(SettingError):
            attempt()
    assert store.load("t") == SHOTS


LONG = {"max_tokens": 900, "logit_bias": {0: -99, 2: -99}}


@pytest.fixture
def sampled(monkeypatch):
    """One entry for each token that the engine writes."""
    tokens, choose = [], Sampler.choose
    monkeypatch.setattr(Sampler, "choose", lambda *arguments: tokens.append(None) or choose(*arguments))
    return tokens


@pytest.mark.parametrize("stop", ["cancel", "close"])
@pytest.mark.parametrize("face", ["core", "chat model", "generate"])
def test_another_thread_stops_a_stream_and_its_reader_gets_the_cancelled_reply(chat_model, face, stop, sampled):
    source = {"core": chat_model.core, "chat model": chat_model, "generate": Generate(chat_model)}[face]
    stream, has_begun = source.stream("Tell a story.", **LONG), threading.Event()
    with ThreadPoolExecutor(1) as other:
        reading = other.submit(lambda: [has_begun.set() or chunk for chunk in stream])
        assert has_begun.wait(60)
        getattr(stream, stop)()
        chunks = reading.result(60)
    if face == "core":
        assert stream.reply is chunks[-1].reply and stream.reply.state == "cancelled"
    elif stop == "cancel":
        receipt = chunks[-1].reply.receipt if face == "generate" else chunks[-1].response_metadata["receipt"]
        assert receipt["state"] == "cancelled"
    chat_model.core.generate("Hi")
    assert len(sampled) < 200


async def test_closing_a_stored_chain_stops_the_model_and_stores_nothing(chat_model, store, sampled):
    chain = Load(store) | PROMPT | Generate(chat_model, **LONG) | Save(store)
    stream, async_stream = chain.stream({"question": "A story?"}, THREAD), chain.astream({"question": "One?"}, THREAD)
    next(stream), stream.close()
    await anext(async_stream), await async_stream.aclose()
    await chat_model.ainvoke("Hi")
    assert len(sampled) < 200 and await store.alist() == []


def test_a_chunk_cancels_its_chain_and_the_partial_turn_is_stored(chat_model, store):
    chunks = (Load(store) | PROMPT | Generate(chat_model, **LONG) | Save(store)).stream(
        {"question": "A story?"}, THREAD
    )
    (first := next(chunks)).cancel()
    text = first + "".join(chunks)
    _, answer = kept = store.load("t")
    assert (answer.content, answer.receipt.state) == (text, "cancelled") and replay_all(chat_model.core, kept) == 1


def test_a_cancelled_object_replays(starter):
    model = Model(starter, temperature=0)
    stream = model.stream("Describe Paris.", schema=City, max_tokens=60)
    next(stream), stream.cancel()
    assert stream.reply.state == "cancelled" and replay_all(model, stream.reply.history) == 1


def test_a_long_system_prompt_is_stored_once_and_goes_with_its_last_conversation(gguf, store, tmp_path):
    llm, system = ChatLlamaCpp(model_path=gguf, n_ctx=2304, max_tokens=2), "Zanzibar " + words(2000)
    chain = Load(store) | Assemble(("system", system), key("history"), key("question")) | Generate(llm) | Save(store)
    for name in "abab":
        chain.invoke({"question": "Why?"}, {"configurable": {"thread_id": name}})

    def copies():
        with store._database.reading() as connection:
            return "".join(connection.connection.iterdump()).count("Zanzibar")

    assert llm.core.count(assemble(("system", system), "Why?")) > 2000 and copies() == 1
    store.load("a").save(tmp_path / "a.json")
    assert (tmp_path / "a.json").read_text().count("Zanzibar") == 1
    store.delete("a")
    assert copies() == 1 and replay_all(llm.core, Store(store.url).load("b")) == 2
    store.delete("b")
    assert copies() == 0
