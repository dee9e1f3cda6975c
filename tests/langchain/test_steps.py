import pickle
import threading

import pytest
from langchain_core.documents import Document
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableBranch, RunnableLambda
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler

from tests.support import tiny
from tests.support.samples import ADD, SHOTS, City, chat, png, step, words
from turnchain import History, Reply, Store, assemble, pin
from turnchain.errors import ConflictError, MessageError, PartialReplyError, SettingError
from turnchain.langchain import Append, Assemble, ChatLlamaCpp, Generate, Load, Passages, Save, Trim, key

PROMPT = Assemble(("system", 'Answer like {"ok": true}'), pin(SHOTS), key("history", optional=True), key("question"))
OPENING = assemble(("system", 'Answer like {"ok": true}'), SHOTS)
THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture(scope="module")
def llm(gguf):
    return ChatLlamaCpp(model_path=gguf, n_ctx=512, max_tokens=8, temperature=0, prepare=False)


async def test_the_receipt_names_the_untrimmed_history_however_the_chain_is_called(llm, received):
    chain, inputs = PROMPT | Trim(llm) | llm, {"history": chat(40), "question": "Why?"}
    streamed, astreamed = list(chain.stream(inputs)), [chunk async for chunk in chain.astream(inputs)]
    answers = [
        chain.invoke(inputs),
        await chain.ainvoke(inputs),
        *chain.batch([inputs] * 2),
        *await chain.abatch([inputs]),
    ]
    for message in [*answers, sum(streamed[1:], streamed[0]), sum(astreamed[1:], astreamed[0])]:
        receipt = message.response_metadata["receipt"]
        assert (receipt["messages_sha256"], receipt["dropped"][0][0]) == ((OPENING + chat(40)).sha256, 3)
        assert message.text == answers[0].text
    assert all(prompt.messages[:3] == OPENING for prompt in received)
    assert llm.core.replay(receipt, OPENING + chat(40) + "Why?").text == message.text


def test_one_conversation_has_one_hash_in_the_core_and_both_frameworks(llm, gguf):
    from llama_index.core.chat_engine import SimpleChatEngine

    from turnchain.llamaindex import HistoryMemory, LlamaCPP

    other = LlamaCPP(model_path=gguf, context_window=512, max_new_tokens=8, temperature=0)
    engine = SimpleChatEngine.from_defaults(llm=other, memory=(memory := HistoryMemory.from_defaults(SHOTS, other)))
    core, chained = SHOTS, SHOTS
    for question in ("And a fruit?", "Another?"):
        core = llm.core.generate(question, history=core).history
        chained += (Assemble(chained, question) | Trim(llm) | Generate(llm)).invoke({}).turn
        engine.chat(question)
    assert core.sha256 == chained.sha256 == memory.history.sha256
    assert {history[-1].receipt.messages_sha256 for history in (core, chained, memory.history)} == {core[:4].sha256}


async def test_assemble_runs_its_inputs_concurrently_and_keeps_their_order():
    barrier = threading.Barrier(2, timeout=20)
    untaken = RunnableBranch((lambda _: False, lambda _: "never"), lambda _: None)
    step = Assemble(
        lambda x: (barrier.wait(), "first")[1], untaken, RunnableLambda(lambda x: (barrier.wait(), x["n"])[1]), {"k": 1}
    )
    for value in (step.invoke({"n": 2}), await step.ainvoke({"n": 2})):
        assert value.history == History(["first", "2", '{"k": 1}'])


def test_a_missing_key_is_named():
    with pytest.raises(MessageError, match="no 'question'"):
        PROMPT.invoke({"qestion": "typo"})


def test_schemas_and_tracing(llm):
    chain = PROMPT | Trim(llm) | Generate(llm)
    assert (
        chain.get_input_jsonschema()["required"] == ["question"]
        and "text" in chain.get_output_jsonschema()["properties"]
    )
    assert PROMPT.get_output_jsonschema()["properties"]["window"]["type"] == "array"
    chain.invoke({"question": "Why?"}, {"callbacks": [runs := RunCollectorCallbackHandler()]})
    steps = runs.traced_runs[0].child_runs
    assert [run.name for run in steps] == ["Assemble", "Trim", "Generate"] and steps[2].child_runs[
        0
    ].name == "ChatLlamaCpp"


@pytest.mark.parametrize("call", ["invoke", "stream"])
def test_refining_carries_the_whole_history(llm, call):
    refine = PROMPT | Trim(llm) | Generate(llm) | Append("user", "Make it shorter.") | Trim(llm) | Generate(llm)
    result = getattr(refine, call)({"history": chat(40), "question": "Why?"})
    reply = result if call == "invoke" else list(result)[-1].reply
    assert (len(reply.history), reply.turn[0].content) == (87, "Make it shorter.") and reply.history[-3].receipt


def test_append_takes_wired_content_and_refuses_what_would_mislead(llm):
    record = Append("assistant", key("answer"), history=key("history"))
    assert record.invoke({"history": SHOTS[:1], "answer": "Blue."}).history == SHOTS
    with pytest.raises(PartialReplyError):
        record.invoke({"history": SHOTS[:1], "answer": llm.invoke("Tell me a long story.")})
    with pytest.raises(MessageError, match="Generate"):
        (llm | Append("user", "More.")).invoke("Hi")


def test_any_chat_model_takes_the_value_and_trim_needs_none():
    hosted = FakeListChatModel(responses=["Sure."])
    value = (PROMPT | Trim(max_tokens=100) | Append("assistant", hosted)).invoke(
        {"history": chat(40), "question": "Why?"}
    )
    assert value.history == OPENING + chat(40) + "Why?" + ("assistant", "Sure.")
    assert len(value.to_messages()) < 12 and value.to_string().endswith("AI: Sure.")
    assert len(Trim(max_tokens=99).invoke(ChatPromptTemplate([("user", "{q}")]).invoke({"q": "Hi"})).history) == 1
    for unusable in (lambda: Trim(hosted), lambda: Generate(hosted)):
        with pytest.raises(SettingError):
            unusable()


def test_trim_reads_tools_and_reply_room_through_wrappers(llm):
    bound = llm.bind_tools([ADD, City], max_tokens=100).with_retry().with_fallbacks([llm])
    value = Trim(bound, step=0).invoke(chat(40) + "Why?")
    assert 370 < value.window.tokens == llm.get_num_tokens_from_messages(value.to_messages(), [ADD, City]) <= 412


def test_overflow_is_langchains_error_and_triggers_fallbacks(llm):
    for runnable in (llm, Trim(llm)):
        with pytest.raises(ContextOverflowError):
            runnable.invoke(words(900))
        assert runnable.with_fallbacks([RunnableLambda(lambda _: "fell back")]).invoke(words(900)) == "fell back"


def test_a_list_changed_after_trimming_is_sent_as_it_is(llm, received):
    messages = Trim(llm).invoke(chat(40) + "Why?").to_messages()
    messages[-1] = HumanMessage("How?")
    assert llm.invoke(messages).response_metadata["receipt"]["dropped"] == []
    assert received[0].messages == History.of(messages)


def test_passages_share_the_budget_and_stay_out_of_the_history(llm, received):
    chain = PROMPT | Passages(llm, lambda question: [Document(f"{question} {words(300)}")] * 3) | Generate(llm)
    reply = chain.invoke({"history": chat(40), "question": "Why?"})
    assert reply.turn[0].content == "Why?" and "Why? " + words(9) in received[0].messages[-1].content
    assert 500 <= reply.receipt.input_tokens <= 504
    context = received[0].messages[-1].content.removesuffix("Why?")
    assert llm.core.replay(reply.receipt, reply.history, context=context).text == reply.text


def test_images_pass_through_the_steps(gguf):
    import base64

    llm = ChatLlamaCpp(model_path=gguf, mmproj_path=tiny.projector(), n_ctx=512, max_tokens=1)
    block = {"type": "image", "base64": base64.b64encode(png("red")).decode(), "mime_type": "image/png"}
    value = (PROMPT | Trim(llm)).invoke({"history": chat(40), "question": HumanMessage([block, "What is it?"])})
    receipt = Generate(llm).invoke(value).receipt
    assert receipt.input_tokens == value.window.tokens and len(receipt.inputs["images"]) == 1 and receipt.dropped


def test_a_chain_pickles(llm):
    chain = PROMPT | Trim(llm) | Generate(llm)
    assert (
        pickle.loads(pickle.dumps(chain)).invoke({"question": "Why?"}).history
        == chain.invoke({"question": "Why?"}).history
    )


async def test_a_stored_chain_streams_and_saves_whole_turns_only(llm, store_url):
    store = Store(store_url)
    chain = Load(store) | PROMPT | Trim(llm) | Generate(llm) | Save(store)
    assert isinstance(chain.invoke({"question": "One?"}, THREAD), Reply)
    assert len(list(chain.stream({"question": "Tell a story."}, THREAD))) > 3
    chunks = [chunk async for chunk in chain.astream({"question": "Tell another."}, THREAD)]
    abandoned = chain.stream({"question": "Abandoned?"}, THREAD)
    next(abandoned), abandoned.close()
    with pytest.raises(ContextOverflowError):
        await chain.ainvoke({"question": words(900)}, THREAD)
    stored = store.load("t")
    assert [m.content for m in stored[::2]] == ["One?", "Tell a story.", "Tell another."]
    assert stored[-1].content == "".join(chunks) and stored[-1].receipt.messages_sha256 == (OPENING + stored[:4]).sha256
    with pytest.raises(SettingError, match="thread_id"):
        chain.invoke({"question": "Who?"})


def test_a_turn_that_lands_meanwhile_is_a_conflict(llm, tmp_path):
    store = Store(tmp_path / "chats.db")
    meanwhile = RunnableLambda(lambda reply: (store.append("t", ["Else?", AIMessage("Else.")]), reply)[1])
    with pytest.raises(ConflictError):
        (Load(store) | PROMPT | Generate(llm) | meanwhile | Save(store)).invoke({"question": "Why?"}, THREAD)
    assert len(store.load("t")) == 2


@pytest.mark.parametrize("already_stored", [False, True])
def test_a_stored_chain_keeps_tool_results_once(llm, tmp_path, already_stored):
    store, (call, result) = Store(tmp_path / "chats.db"), step(1)
    store.save("t", ["Add them.", call, result if already_stored else None])
    chain = Load(store) | Assemble(key("history"), key("result", optional=True)) | Generate(llm) | Save(store)
    reply = chain.invoke({"result": None if already_stored else result}, THREAD)
    assert store.load("t") == History(["Add them.", call, result, reply.message])
