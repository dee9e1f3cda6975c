"""A retrieval chat in a full window: two new passages of 200 tokens a turn. The cold first turn is not counted."""

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.chat_engine import ContextChatEngine
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.schema import NodeWithScore, TextNode

from benchmarks import floor, peers
from benchmarks.long_chat import WINDOW_PER_TURN, earlier, new_tokens, run_turns, with_receipts
from benchmarks.material import LONG_REPLY, THREADS, passage
from turnchain.llamaindex import FittedChatEngine, HistoryMemory, LlamaCPP

PASSAGES, PASSAGE = 2, 200
# The share of the window that the stock memory gives to the history. turnchain's is given the same.
HISTORY_SHARE = 0.75
STOCK_TURNS = 2


class NewPassages(BaseRetriever):
    """Costs nothing, so that only the chat engines are timed."""

    _given = 0

    def _retrieve(self, query_bundle):
        self._given += PASSAGES
        texts = (passage(PASSAGE, 200 + 4 * (self._given + number)) for number in range(PASSAGES))
        return [NodeWithScore(node=TextNode(text=text), score=1) for text in texts]


def ours(subject, turns, settings):
    settings = subject.chat | {"n_threads": THREADS} | settings
    llm = LlamaCPP(
        model_path=subject.path, context_window=subject.window, max_new_tokens=LONG_REPLY, model_kwargs=settings
    )
    memory = HistoryMemory.from_defaults(earlier(), llm, context_share=1 - HISTORY_SHARE)
    llm.complete("Hi", max_tokens=1)
    result = run_turns(FittedChatEngine.from_defaults(NewPassages(), llm, memory).chat, turns)
    return with_receipts(result, memory.history)


def stock(subject):
    with peers.server("-c", subject.window, *peers.TUNED, path=subject.path) as server:
        llm = LlamaCPP(base_url=server.url, max_new_tokens=LONG_REPLY, model_kwargs=subject.chat)
        memory = ChatMemoryBuffer.from_defaults(earlier().to_llamaindex(), llm)
        return run_turns(ContextChatEngine.from_defaults(NewPassages(), llm=llm, memory=memory).chat, STOCK_TURNS)


def run(report):
    for subject in report.subjects:
        turns = round(HISTORY_SHARE * subject.window / WINDOW_PER_TURN)
        report.section(f"RAG chat on {subject.title}, per turn")
        exact = report.run("`FittedChatEngine`", ours, subject, turns, {})
        theirs = report.run("`ContextChatEngine` on the tuned llama-server", stock, subject)
        report.ratio(f"RAG chat on {subject.title} against the stock engine", theirs.mean, exact.mean, 3)
        if not report.options.quick:
            report.run("`FittedChatEngine`, `exact=False`", ours, subject, turns, {"exact": False})
            new = new_tokens(subject) + PASSAGES * PASSAGE
            report.run(floor.LABEL, floor.floor, subject, exact.depth - new, new, LONG_REPLY)
