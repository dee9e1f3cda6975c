"""Every other feature through each interface, at 100, 10,000 and 100,000 messages. Replies are one cached token."""

import itertools
import pickle
import tempfile
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import Result, duration, repeat
from benchmarks.material import conversation, gguf, passage
from tests.support import servers
from turnchain import History, Store, assemble, trim

SIZES = (100, 10_000, 100_000)


def features(history, folder, postgres):
    from llama_index.core.chat_engine import SimpleChatEngine

    from turnchain.langchain import Assemble, ChatLlamaCpp, Generate, Trim, key
    from turnchain.llamaindex import HistoryMemory, LlamaCPP

    llm = ChatLlamaCpp(model_path=gguf(), n_ctx=512, max_tokens=1, prepare=False)
    other = LlamaCPP(model_path=gguf(), context_window=512, max_new_tokens=1, model_kwargs={"prepare": False})
    chain = Assemble(("system", "Be brief."), key("history"), "Why?") | Trim(llm) | Generate(llm)
    memory, passages = HistoryMemory.from_defaults(history, other), [passage(200, n) for n in range(10)]
    engine = SimpleChatEngine.from_defaults(llm=other, memory=memory, system_prompt="Be brief.")
    file, theirs, asked = Path(folder, "chat.json"), history.to_langchain(), history + "Why?"

    def engine_turn():
        memory.history = history
        engine.chat("Why?")

    yield "one turn, core", lambda: llm.core.generate("Why?", history=history, overflow="trim")
    yield "one turn, LangChain", lambda: chain.invoke({"history": history})
    yield "one turn, LlamaIndex", engine_turn
    yield "assemble behind a system prompt", lambda: assemble(("system", "Be brief."), history, "Why?").sha256
    yield "trim with tiktoken", lambda: trim(asked, 4000)
    yield "fit ten passages", lambda: llm.core.fit_passages(asked, passages)
    yield "draw a window", lambda: llm.core.trim(asked)._repr_html_()
    yield "read a LangChain list", lambda: History.of(theirs)
    yield "export to LangChain", history.to_langchain
    yield "export to LlamaIndex", history.to_llamaindex
    yield "pickle and unpickle", lambda: pickle.loads(pickle.dumps(history))
    yield "save a file", lambda: history.save(file)
    yield "load a file", lambda: History.load(file)
    for kind, url in (("SQLite", Path(folder, f"{len(history)}.db")), ("PostgreSQL", postgres)):
        if url:
            store, name = Store(url), str(len(history))
            longer = itertools.accumulate(itertools.repeat(history[:2]), initial=store.save(name, history))
            yield f"save a turn, {kind}", lambda: store.save(name, next(longer))  # noqa: B023
            yield f"load uncached, {kind}", lambda: Store(url).load(name)  # noqa: B023


def measure():
    cells = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        postgres = servers.postgres_folder() and stack.enter_context(servers.postgres()) + "/postgres"
        for size in SIZES:
            for name, function in features(conversation(size // 2), folder, postgres):
                seconds = Result(repeat(function, 1 if size == SIZES[-1] else 5)).median
                tracemalloc.start()
                function()
                peak = tracemalloc.get_traced_memory()[1] / 2**20
                tracemalloc.stop()
                cells.setdefault(name, []).append(f"{duration(seconds)}, {peak:.1f} MB")
    return cells


def run(report):
    print("\n### Other features: median time, and Python's peak allocation\n")
    print(f"| Feature | {' | '.join(f'{size:,} messages' for size in SIZES)} |\n" + "|---" * 4 + "|")
    for name, cells in measure().items():
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
