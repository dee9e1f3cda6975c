import pickle

import pytest
from llama_index.core import PromptTemplate
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.chat_engine import (
    CondensePlusContextChatEngine,
    CondenseQuestionChatEngine,
    ContextChatEngine,
    SimpleChatEngine,
)
from llama_index.core.llms import ChatMessage, ImageBlock, TextBlock
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.tools import FunctionTool
from llama_index.core.workflow import Context, JsonSerializer

from tests.model.test_local import CALL
from tests.support import tiny
from tests.support.samples import SHOTS, City, chat, png, words
from turnchain import History, Store, assemble, pin
from turnchain.errors import ConflictError, ContextOverflowError, ImageError, OutputError, SettingError
from turnchain.llamaindex import FittedChatEngine, HistoryMemory, LlamaCPP


class Fixed(BaseRetriever):
    def __init__(self, *texts):
        super().__init__()
        self.texts = texts

    def _retrieve(self, query_bundle):
        return [
            NodeWithScore(node=TextNode(text=text, id_=str(n)), score=1 - n / 10) for n, text in enumerate(self.texts)
        ]


ENGINES = {
    "simple": lambda retriever, **parts: SimpleChatEngine.from_defaults(system_prompt="Be brief.", **parts),
    "context": ContextChatEngine.from_defaults,
    "condense_plus_context": CondensePlusContextChatEngine.from_defaults,
    "condense_question": lambda retriever, **parts: CondenseQuestionChatEngine.from_defaults(
        RetrieverQueryEngine.from_args(retriever, llm=parts["llm"]), **parts
    ),
    "fitted": FittedChatEngine.from_defaults,
}


@pytest.fixture(scope="module")
def llm(gguf):
    return LlamaCPP(
        model_path=gguf, context_window=1024, max_new_tokens=8, temperature=0, model_kwargs={"prepare": False}
    )


async def ask(engine, question, way):
    if way == "chat":
        return str(engine.chat(question))
    if way == "achat":
        return str(await engine.achat(question))
    if way == "stream":
        return "".join(engine.stream_chat(question).response_gen)
    return "".join([piece async for piece in (await engine.astream_chat(question)).async_response_gen()])


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.slow
async def test_20_rag_turns_in_a_1024_window(llm, name):
    memory = HistoryMemory.from_defaults(llm=llm)
    engine = ENGINES[name](Fixed(words(60, "a"), words(60, "b")), llm=llm, memory=memory)
    for turn in range(20):
        answer = await ask(engine, words(45, turn), ("chat", "stream", "achat", "astream")[turn % 4])
        question, kept = memory.history[2 * turn :]
        assert (question.content, kept.content.strip()) == (words(45, turn), answer.strip())
        assert kept.receipt.input_tokens + 8 <= 1024 and kept.partial == (kept.receipt.state != "complete")
        if name != "condense_question":
            assert kept.receipt.messages_sha256 == memory.history[:-2].sha256
    assert llm.core.count(memory.history) > 1024


@pytest.mark.parametrize("name", ["simple", "context"])
async def test_the_memory_keeps_the_models_own_text(llm, script, name):
    script(llm.core, "\n Blue. ")
    memory = HistoryMemory.from_defaults(llm=llm)
    await ask(ENGINES[name](Fixed("sky"), llm=llm, memory=memory), "Color?", "stream")
    assert memory.history[-1].content == "\n Blue. "


def test_a_context_engine_folds_two_system_messages_and_leaves_history_text_alone(llm, received):
    history = assemble(("system", "Mine."), "What is {query_str} in f() {}?", ("assistant", "{context_str}"))
    memory = HistoryMemory.from_defaults(history, llm)
    ContextChatEngine.from_defaults(Fixed("The passage."), llm=llm, memory=memory).chat("Why?")
    system, *rest = received[0].messages
    assert (
        "The passage." in system.content
        and system.content.endswith("\n\nMine.")
        and History(rest) == history[1:] + "Why?"
    )
    receipt = memory.history[-1].receipt
    assert receipt.adjustments == ["folded_system"]
    theirs = system.content.removesuffix("\n\nMine.")
    assert llm.core.replay(receipt, memory.history, system_prompt=theirs).history == memory.history


def test_passages_packed_by_another_tokenizers_count_are_shortened_and_reported(llm):
    memory = HistoryMemory.from_defaults(llm=llm)
    ContextChatEngine.from_defaults(Fixed("1234567890 " * 91), llm=llm, memory=memory).chat("Why?")
    assert memory.history[-1].receipt.adjustments == ["shortened_context"]


@pytest.mark.slow
def test_one_oversized_node_for_10_turns(llm, received):
    engine = FittedChatEngine.from_defaults(Fixed("row,1,2\n" * 400, "unused"), llm=llm, system_prompt="Be brief.")
    for turn in range(10):
        response = engine.chat(f"Question {turn}?")
        assert len(received) == turn + 1 and received[-1].messages[-1].content.endswith(f"Question {turn}?")
        assert (response.metadata["shortened"], response.metadata["omitted"]) == (["0"], ["1"])
        assert response.source_nodes[0].text in received[-1].messages[-1].content
        assert 1010 <= response.metadata["receipt"]["input_tokens"] <= 1016
    assert received[-1].messages[1:-1] == engine.memory.history[:-2]
    assert response.metadata["receipt"]["cached_tokens"] > llm.core.count(engine.memory.history[:-2]) - 100


def test_pins_survive_the_memory_and_the_llm(llm, received):
    memory = HistoryMemory.from_defaults(assemble(pin(SHOTS), chat(60)), llm)
    memory.set(memory.get_all())
    llm.chat([*memory.get(), ChatMessage(words(700))])
    assert received[0].messages[:2] == SHOTS and len(memory.history) == 122


def test_the_llm_trims_by_default_and_can_refuse(llm, gguf):
    messages = (chat(60) + "Why?").to_llamaindex()
    assert llm.chat(messages).additional_kwargs["receipt"]["dropped"]
    with pytest.raises(ContextOverflowError):
        LlamaCPP(model_path=gguf, context_window=1024, overflow="error").chat(messages)
    with pytest.raises(SettingError, match="chat template"):
        LlamaCPP(model_path=gguf, messages_to_prompt=str)


async def test_completions_and_cumulative_streams(starter):
    llm = LlamaCPP(model_path=starter, max_new_tokens=8, temperature=0)
    question = "What is the capital of France?"
    parts = list(llm.stream_complete(question))
    async_parts = [part async for part in await llm.astream_complete(question)]
    texts = {llm.complete(question).text, (await llm.acomplete(question)).text, parts[-1].text, async_parts[-1].text}
    assert texts == {"".join(part.delta for part in parts)} and "Paris" in parts[-1].text


async def test_structured_predict(starter):
    llm = LlamaCPP(model_path=starter, max_new_tokens=8, temperature=0)
    prompt, room = PromptTemplate("Describe {city}."), {"max_tokens": 60}
    results = [
        llm.structured_predict(City, prompt, room, city="Paris"),
        await llm.astructured_predict(City, prompt, room, city="Paris"),
    ]
    results.append(list(llm.stream_structured_predict(City, prompt, dict(room), city="Paris"))[-1])
    assert [type(result) for result in results] == [City] * 3
    with pytest.raises(OutputError, match="cut off"):
        llm.structured_predict(City, prompt, city="Paris")


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def test_streamed_tool_calls_are_readable_on_every_chunk(llm, script):
    script(llm.core, "<think>Hm.</think>", *CALL)
    parts = llm.stream_chat_with_tools([FunctionTool.from_defaults(add)], "Add.", max_tokens=99)
    calls = [llm.get_tool_calls_from_response(part, error_on_no_tool_call=False) for part in parts]
    assert calls[0] == [] and [call.tool_kwargs for call in calls[-1]] == [{"a": 2, "b": 9}]


class Steered(LlamaCPP):
    """A 135M model does not decide to call tools, so the loop is steered. It writes each call itself."""

    def _prepare_chat_with_tools(self, *arguments, **options):
        request = super()._prepare_chat_with_tools(*arguments, **options)
        if sum(m.role == "tool" for m in request["messages"]) < 6:
            return request | {"tool_choice": "read_page"}
        return request | {"tool_choice": "none", "grammar": 'root ::= "Done."'}


@pytest.mark.slow
async def test_a_function_agent_outgrows_its_window_and_its_context_serialises(starter):
    def read_page(number: int) -> str:
        """Read one page of the book."""
        return words(110, number % 100)

    llm = Steered(model_path=starter, context_window=512, max_new_tokens=64, temperature=0)
    agent, memory = (
        FunctionAgent(tools=[read_page], llm=llm, system_prompt="Read."),
        HistoryMemory.from_defaults(llm=llm),
    )
    await agent.run("Read page 1, then the next pages.", memory=memory, ctx=(context := Context(agent)))
    assert len(memory.history) == 14 and llm.core.count(memory.history) > 512
    assert (
        memory.history[-1].receipt.dropped and memory.history[-1].receipt.messages_sha256 == memory.history[:-1].sha256
    )
    restored = Context.from_dict(agent, context.to_dict(JsonSerializer()), JsonSerializer())
    again = await restored.store.get("memory")
    assert again.history == memory.history and again.history[-1].receipt == memory.history[-1].receipt
    assert again.llm.core.context_limit == 512


def test_an_assigned_field_takes_effect(gguf):
    llm = LlamaCPP(model_path=gguf, context_window=256, temperature=0)
    llm.max_new_tokens = 2
    assert llm.complete("Tell me a story.").raw["usage"]["completion_tokens"] == 2


def test_the_llm_and_memory_pickle(llm):
    memory = pickle.loads(pickle.dumps(HistoryMemory.from_defaults(pin(SHOTS), llm)))
    assert memory.history[0].pinned and memory.llm.complete("Hi").text == llm.complete("Hi").text


def test_a_question_that_an_agent_passes_again_as_input_is_kept(llm):
    memory = HistoryMemory.from_defaults(chat(60) + words(600), llm)
    assert memory.get(input=words(600)) == memory.get() and memory.get()[-1].content == words(600)


async def test_an_agents_image_is_still_seen_on_the_next_turn(gguf, received):
    settings = {"mmproj_path": str(tiny.projector())}
    llm = LlamaCPP(model_path=gguf, context_window=256, max_new_tokens=4, temperature=0, model_kwargs=settings)
    agent, memory = FunctionAgent(llm=llm), HistoryMemory.from_defaults(chat(20), llm)
    question = ChatMessage([ImageBlock(image=png("red")), TextBlock(text="What is this?")])
    await agent.run(question, memory=memory)
    await agent.run("And why?", memory=memory)
    assert [prompt.images for prompt in received] == [(png("red"),)] * 2
    assert memory.history[40].content == "What is this?" and len(memory.history[41].receipt.inputs["images"]) == 1

    memory.put(question)
    assert HistoryMemory.from_dict(memory.to_dict()).get()[-1].blocks == question.blocks


def test_a_question_about_an_image_is_refused_by_a_model_that_cannot_see_and_estimated_for_a_hosted_one(llm):
    local, hosted = (HistoryMemory.from_defaults(SHOTS, counter) for counter in (llm, None))
    for memory in (local, hosted):
        memory.put(ChatMessage([ImageBlock(image=png("red"))]))
    with pytest.raises(ImageError, match="images"):
        local.get()
    assert History.of(hosted.get())[-1].images == (png("red"),)


def test_a_memory_without_our_llm_counts_with_tiktoken():
    assert 2 < len(HistoryMemory.from_defaults(chat(50), token_limit=200).get()) < 20


def test_a_memory_on_a_store_saves_whole_turns_and_follows_other_writers(llm, store_url):
    def engine():
        memory = HistoryMemory.from_defaults(SHOTS, llm, store=Store(store_url), name="t")
        return SimpleChatEngine.from_defaults(llm=llm, memory=memory), memory

    (first, memory), (second, _), store = engine(), engine(), Store(store_url)
    first.chat("One?")
    with pytest.raises(ContextOverflowError):
        first.chat(words(2000))
    second.chat("Two?"), first.chat("Three?")
    assert [m.content for m in store.load("t")[::2]] == ["Name a color.", "One?", "Two?", "Three?"]
    assert store.load("t")[-1].receipt and HistoryMemory.from_dict(memory.to_dict()).history == store.load("t")

    memory.put(ChatMessage("Slow?"))
    second.chat("Quick?")
    with pytest.raises(ConflictError):
        memory.put(ChatMessage("Late.", role="assistant"))
    first.chat("Again?")
    before = store.load("t")
    memory.reset()
    assert len(before) == 12 and store.load("t") == History() and store.find(before.sha256) == before


def test_logprobs_are_where_llamaindex_keeps_them(llm):
    *_, streamed = llm.stream_chat([ChatMessage("Hi")], logprobs=True, top_logprobs=2)
    for response in (streamed, llm.complete("Hi", logprobs=2)):
        assert "".join(place[0].token for place in response.logprobs) == llm.complete("Hi").text
        assert {len(place) for place in response.logprobs} == {2}
