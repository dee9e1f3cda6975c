"""When a summary is written, where it is kept, and what happens if it fails."""

import threading

import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from llama_index.core.llms import ChatMessage

from tests.engines.test_cache import settle
from tests.llamaindex.test_llamaindex import ENGINES, Fixed
from tests.support.samples import chat, python, replay_all, step, words
from turnchain import History, Model, Store, Summary, assemble, trim
from turnchain.langchain import Append, Assemble, ChatLlamaCpp, Trim, TrimMiddleware, key
from turnchain.llamaindex import HistoryMemory, LlamaCPP
from turnchain.model.summaries import ModelWriter
from turnchain.trimming import summarising
from turnchain.trimming.summary import latest_in

BISCUIT = History(["My dog is called Biscuit.", ("assistant", "A fine name.")])


@pytest.fixture(autouse=True)
def restart():
    """Forgets the summaries that this process holds in memory."""
    summarising._draft.cache_clear()
    return summarising._draft.cache_clear


@pytest.fixture
def written(monkeypatch):
    """The name of the thread on which each summary was written."""
    threads, write = [], ModelWriter.write

    def watched(self, request, max_tokens):
        answer = write(self, request, max_tokens)
        threads.append(threading.current_thread().name)
        return answer

    monkeypatch.setattr(ModelWriter, "write", watched)
    return threads


def test_a_summary_is_written_when_the_cut_moves_from_the_warm_cache_and_replays(model, written):
    history, cuts, summaries = chat(20), set(), set()
    for turn in range(10):
        window = model.trim(history + words(60, turn), summary=60, system_prompt="Be brief.")
        history = model.generate(window, system_prompt="Be brief.").history
        assert window.tokens == model.count(window, system_prompt="Be brief.") <= model.prompt_budget()
        if window.dropped:
            cuts.add(window.dropped), summaries.add(window.summary.receipt.prompt_sha256)
            assert window.summary.text.splitlines()[0] in window.history[0].content
    assert len(written) == len(cuts) == len(summaries) == 2
    receipt = window.summary.receipt
    assert receipt.cached_tokens > receipt.input_tokens - 200 > 200
    saved = History.of(history.to_document())
    assert model.replay(receipt, saved).text.strip().startswith(window.summary.text)
    assert model.replay(saved[-1].receipt, saved).message == saved[-1]


def test_a_stored_summary_is_not_made_again_after_a_restart_and_is_deleted_with_the_rest(model, gguf, store_url):
    reply = model.generate(window := model.trim(chat(40) + "Why?", summary=60))
    with Store(store_url) as store:
        store.save("t", reply.history)
        code = """
            import sys, turnchain
            model = turnchain.Model(sys.argv[1], n_ctx=1024, max_tokens=16)
            print(model.trim(turnchain.Store(sys.argv[2]).load("t") + "How?", summary=60).summary.receipt.to_json())
        """
        assert python(code, gguf, store_url).strip() == window.summary.receipt.to_json()
        store.delete("t")
        with store._database.reading() as connection:
            assert connection.exec_driver_sql("SELECT count(*) FROM turnchain_inputs").scalar() == 0


def test_a_summary_outlives_a_new_system_prompt_but_not_an_edit_of_what_it_covers(model, restart, written):
    said = model.generate(
        model.trim(assemble(("system", "It is noon."), BISCUIT, chat(40), "Why?"), summary=60)
    ).history
    restart()
    assert model.trim(assemble(("system", "It is five."), said[1:], "How?"), summary=60).summary == latest_in(said)
    assert len(written) == 1
    assert latest_in(assemble(said[0], "My dog is called xxxxxxx.", said[2:])) is None


def test_if_the_writer_fails_the_turn_succeeds_with_the_last_summary_and_its_receipt_says_so(model):
    def broken(messages):
        raise ConnectionError("down")

    first = model.generate(model.trim(chat(40) + "Why?", summary=Summary(60, lambda messages: "They met.")))
    window = model.trim(first.history + chat(30, seed=1) + "How?", summary=Summary(60, broken))
    reply = model.generate(window)
    assert window.summary.text == "They met." and reply.receipt.adjustments == ["summary_failed"]
    assert "summary_failed" not in first.receipt.adjustments and replay_all(model, reply.history) == 2


def test_a_long_backlog_is_read_in_rounds_that_each_fit_and_a_long_summary_is_cut():
    requests = []

    def writer(messages):
        requests.append(messages)
        return f"Round {len(requests)}. {words(400)}"

    history = History(["Go.", step(1, words(9000)), ("assistant", "Done."), words(3000), chat(50), "Why?"])
    window = trim(history, 1000, summary=Summary(100, writer))
    assert window.tokens <= 1000 and window.summary.text.startswith(f"Round {len(requests)}.")
    assert len(requests) > 1 and "Round 1." in requests[1][0].content
    assert all(trim(request, 10**6).tokens <= 1000 for request in requests)
    requests.clear()
    trim(chat(5000) + "Why?", 1000, summary=Summary(100, writer))
    assert 5 < len(requests) < 20


def test_in_a_pause_the_summary_and_its_window_are_ready_before_the_cut(gguf, written):
    with Model(gguf, n_ctx=1024, max_tokens=16, temperature=0) as model:
        history = chat(10, 30)
        for turn in range(12):
            reply = model.generate(window := model.trim(history + words(40, turn), summary=60))
            if window.summary:
                break
            history = reply.history
            for thread in threading.enumerate():
                if thread.name == "turnchain-pause":
                    thread.join()
            settle(model)
    assert set(written) == {"turnchain-pause"} and reply.receipt.cached_tokens > reply.receipt.input_tokens - 150


def test_a_servers_model_writes_the_summary(server):
    with Model(base_url=server.url, n_ctx=1024, max_tokens=16) as remote:
        reply = remote.generate(window := remote.trim(BISCUIT + chat(40) + "My dog?", summary=60, recall=100))
    assert window.summary.receipt.model["engine"] == "server" and 0 in window.recalled
    assert reply.receipt.input_tokens == window.tokens and latest_in(reply.history) == window.summary


@pytest.fixture
def hosted(starter_server):
    return ChatOpenAI(base_url=starter_server.url, api_key="-", max_tokens=16, temperature=0)


@pytest.mark.slow
def test_a_chain_on_a_hosted_model_keeps_its_summary_in_the_history(hosted, restart):
    chain = Assemble(key("history"), key("question")) | Trim(hosted, max_tokens=600, summary=60, recall=100)
    chain |= Append("assistant", hosted, allow_partial=True)
    value = chain.invoke({"history": BISCUIT + chat(25), "question": "What is my dog called?"})
    assert "Biscuit" in value.history[-1].content and value.window.summary.receipt is None
    assert latest_in(History.of(value.history.to_document())) == value.window.summary


@pytest.mark.parametrize("is_hosted", [False, True])
@pytest.mark.slow
def test_an_agent_is_shown_all_three_and_its_state_keeps_the_summary(gguf, hosted, is_hosted):
    llm = hosted if is_hosted else ChatLlamaCpp(model_path=gguf, n_ctx=1024, max_tokens=16, temperature=0)
    shown = []

    class Watched(TrimMiddleware):
        def wrap_model_call(self, request, handler):
            return super().wrap_model_call(request, lambda seen: shown.extend(seen.messages) or handler(seen))

    earlier = BISCUIT + chat(25) + "Read." + step(1, words(5000)) + ("assistant", "Done.") + "What is my dog called?"
    agent = create_agent(llm, middleware=[Watched(max_tokens=700, summary=60, recall=100)])
    state = History.of(agent.invoke({"messages": earlier.to_langchain()})["messages"])
    assert state[:-1] == earlier and latest_in(state).text.splitlines()[0] in shown[0].text
    assert "Biscuit" in shown[-1].text and "are left out here" in shown[-3].text


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.slow
def test_every_chat_engine_recalls_and_summarises(gguf, name, received):
    llm = LlamaCPP(
        model_path=gguf, context_window=2048, max_new_tokens=8, temperature=0, model_kwargs={"prepare": False}
    )
    memory = HistoryMemory.from_defaults(
        BISCUIT + chat(25), llm, recall=100, summary=40, token_limit=600 if name == "simple" else None
    )
    memory = HistoryMemory.from_json(memory.to_json())
    ENGINES[name](Fixed(words(1200 if name == "fitted" else 5)), llm=memory.llm, memory=memory).chat(
        "What is my dog called?"
    )
    assert any("> I said: My dog is called Biscuit." in prompt.messages[-1].content for prompt in received)
    assert memory.history[-2].content == "What is my dog called?" and latest_in(memory.history)
    assert replay_all(llm.core, memory.history) == 1


def test_a_memory_for_a_hosted_model_keeps_its_summary_through_json():
    memory = HistoryMemory.from_defaults(chat(40), token_limit=600, summary=Summary(60, lambda messages: "They met."))
    memory.put(ChatMessage("Why?")), memory.get(), memory.put(ChatMessage("So.", role="assistant"))
    restored = HistoryMemory.from_json(memory.to_json())
    restored.put(ChatMessage("How?"))
    assert "> They met." in restored.get()[0].content
