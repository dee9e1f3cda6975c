"""What a turn costs outside llama.cpp, for each feature through each interface, in a short chat and a long one.

Every turn is a new one. The model is three layers of the starter, since only the time around it counts.
"""

import asyncio
import statistics
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda
from langchain_core.utils.function_calling import convert_to_openai_tool
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.chat_engine import SimpleChatEngine
from llama_index.core.schema import NodeWithScore, TextNode

from benchmarks.harness import duration, timed
from benchmarks.material import THREADS, conversation, passage, question
from tests.support import samples, tiny
from tests.support.agents import read_file
from turnchain import History, Model
from turnchain.engines.local.context import Context
from turnchain.langchain import Assemble, ChatLlamaCpp, Generate, Passages, Trim, TrimMiddleware, key
from turnchain.llamaindex import FittedChatEngine, HistoryMemory, LlamaCPP

SIZES, TURNS, WINDOW, REPLY = (200, 20_000), 9, 2048, 4


@dataclass(frozen=True)
class Feature:
    remembering: dict = field(default_factory=dict)
    exact: bool = True
    retrieves: bool = False
    has_tools: bool = False

    @property
    def settings(self):
        return {"n_threads": THREADS, "temperature": 0, "prepare": False, "exact": self.exact}

    def earlier(self, size):
        if not self.has_tools:
            return conversation(size // 2)
        result = read_file("report.txt")
        turns = ([question(n), *samples.step(n, result), ("assistant", passage(30, n))] for n in range(size // 4))
        return History([message for turn in turns for message in turn])


FEATURES = {
    "trimming alone": Feature(),
    "`exact=False`": Feature(exact=False),
    "recall": Feature({"recall": 300}),
    "a summary": Feature({"summary": 60}),
    "four passages": Feature(retrieves=True),
    "an agent behind 30 KB results": Feature(has_tools=True),
}


def found(query):
    return [passage(200, sum(query.encode()) + 5 * number) for number in range(4)]


class Retriever(BaseRetriever):
    def _retrieve(self, query_bundle):
        return [NodeWithScore(node=TextNode(text=text), score=1) for text in found(query_bundle.query_str)]


def core(feature, history):
    model = Model(tiny.shallow(), n_ctx=WINDOW, max_tokens=REPLY, **feature.settings)
    tools = [convert_to_openai_tool(read_file)] if feature.has_tools else None

    def ask(text):
        nonlocal history
        if feature.retrieves:
            window = model.fit_passages(history + text, found(text))
        else:
            window = model.trim(history + text, tools=tools, **feature.remembering)
        history = model.generate(window, tools=tools).history

    return ask


def langchain(feature, history):
    llm = ChatLlamaCpp(model_path=tiny.shallow(), n_ctx=WINDOW, max_tokens=REPLY, model_kwargs=feature.settings)
    if feature.has_tools:
        agent, state = (
            create_agent(llm, [read_file], middleware=[TrimMiddleware()]),
            {"messages": history.to_langchain()},
        )
        return lambda text: state.update(agent.invoke({"messages": [*state["messages"], text]}))
    retriever = RunnableLambda(lambda query: list(map(Document, found(query))))
    fit = Passages(llm, retriever) if feature.retrieves else Trim(llm, **feature.remembering)
    chain = Assemble(key("history"), key("question")) | fit | Generate(llm)

    def ask(text):
        nonlocal history
        history = chain.invoke({"history": history, "question": text}).history

    return ask


def llamaindex(feature, history):
    sizes = {"context_window": WINDOW, "max_new_tokens": REPLY}
    llm = LlamaCPP(model_path=tiny.shallow(), **sizes, model_kwargs=feature.settings)
    memory = HistoryMemory.from_defaults(history, llm, **feature.remembering)
    if feature.has_tools:
        agent = FunctionAgent(tools=[read_file], llm=llm)

        async def ask(text):
            await agent.run(text, memory=memory)

        return lambda text: asyncio.run(ask(text))
    if feature.retrieves:
        return FittedChatEngine.from_defaults(Retriever(), llm, memory).chat
    return SimpleChatEngine.from_defaults(llm=llm, memory=memory).chat


INTERFACES = {"Core": core, "LangChain": langchain, "LlamaIndex": llamaindex}


@contextmanager
def timing_evaluations():
    """Gives a list, which gets the seconds of each evaluation."""
    seconds, evaluate = [], Context.evaluate

    def timed_evaluate(*arguments):
        start = time.perf_counter()
        rows = evaluate(*arguments)
        seconds.append(time.perf_counter() - start)
        return rows

    with patch.object(Context, "evaluate", timed_evaluate):
        yield seconds


def turn_cost(ask):
    """The median of the turns after the first, which loads the model and builds any index."""
    costs = []
    for turn in range(TURNS + 1):
        with timing_evaluations() as evaluations:
            costs.append(timed(ask, question(50_000 + turn)) - sum(evaluations))
    return statistics.median(costs[1:])


def run(report):
    print(f"\n### A turn's time outside llama.cpp, at {' and '.join(f'{size:,}' for size in SIZES)} messages\n")
    print(f"| With | {' | '.join(INTERFACES)} |\n" + "|---" * (len(INTERFACES) + 1) + "|")
    for name, feature in FEATURES.items():
        histories = [feature.earlier(size) for size in SIZES]
        costs = ([turn_cost(start(feature, history)) for history in histories] for start in INTERFACES.values())
        print(f"| {name} | {' | '.join(', '.join(map(duration, pair)) for pair in costs)} |", flush=True)
