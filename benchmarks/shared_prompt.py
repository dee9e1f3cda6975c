"""Chats that take turns behind one system prompt of 1,000 tokens, on a llama-server with four slots."""

from functools import partial
from tempfile import TemporaryDirectory

from benchmarks import peers
from benchmarks.harness import Result, timed
from benchmarks.material import CHAT, REPLY, passage, question

TURNS, SERVER = 6, ("-c", 4 * 2048, "-np", 4)


def later_turns(ask, chats):
    seconds = [timed(ask, chat, question(30 + chats * turn + chat)) for turn in range(TURNS) for chat in range(chats)]
    return Result(seconds[chats:])


def with_messages(answer, chats):
    messages = [[{"role": "system", "content": passage(1000, 0)}] for _ in range(chats)]

    def ask(chat, text):
        messages[chat].append({"role": "user", "content": text})
        messages[chat].append({"role": "assistant", "content": answer(chat, messages[chat])})

    return later_turns(ask, chats)


def langchain(chats):
    from turnchain.langchain import ChatLlamaCpp

    with peers.server(*SERVER) as server:
        llm = ChatLlamaCpp(base_url=server.url, max_tokens=REPLY, model_kwargs=CHAT)
        return with_messages(
            lambda chat, asked: llm.invoke(asked, {"configurable": {"thread_id": f"t{chat}"}}).text, chats
        )


def llamaindex(chats):
    from llama_index.core.chat_engine import SimpleChatEngine

    from turnchain import Store
    from turnchain.llamaindex import HistoryMemory, LlamaCPP

    with peers.server(*SERVER) as server, TemporaryDirectory() as folder:
        llm, store = LlamaCPP(base_url=server.url, max_new_tokens=REPLY, model_kwargs=CHAT), Store(f"{folder}/chats.db")
        memories = [HistoryMemory.from_defaults(llm=llm, store=store, name=f"t{chat}") for chat in range(chats)]
        engines = [SimpleChatEngine.from_defaults(llm=llm, memory=m, system_prompt=passage(1000, 0)) for m in memories]
        return later_turns(lambda chat, text: engines[chat].chat(text), chats)


def plain(chats):
    with peers.server_chat(*SERVER) as ask:
        return with_messages(lambda _, asked: ask(asked, REPLY, **CHAT), chats)


def run(report):
    for chats, title, target in ((1, "One chat", 0.95), (10, "Ten chats", 2)):
        report.section(f"{title} behind a system prompt on llama-server, per later turn")
        contenders = {"turnchain, LangChain": langchain, "turnchain, LlamaIndex": llamaindex, "plain HTTP": plain}
        chain, engine, http = report.run_in_turns(2, {name: partial(one, chats) for name, one in contenders.items()})
        for interface, mine in (("LangChain", chain), ("LlamaIndex", engine)):
            report.ratio(f"{title} on llama-server, {interface}, against plain HTTP", http.mean, mine.mean, target)
