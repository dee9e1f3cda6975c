"""A chat that starts past a full 4,096-token window: 60-token questions, 32-token replies. The first turn is cold."""

import statistics
import time
from contextlib import nullcontext

from benchmarks import peers
from benchmarks.harness import Result, duration, timed
from benchmarks.material import CHAT, REPLY, THREADS, conversation, gguf, question

WINDOW, TURNS, EARLIER = 4096, 40, 45
BUDGET = WINDOW - REPLY
REUSE = ("-np", 1, "--cache-reuse", 64)


def run_turns(ask, turns, pause=0):
    seconds = []
    for text in [question(2 * (EARLIER + turn)) for turn in range(turns)]:
        time.sleep(pause * bool(seconds))
        seconds.append(timed(ask, text))
    return seconds


def ours(seconds, history):
    replies = [message for message in history if message.receipt]
    receipts = [reply.receipt for reply in replies]
    fill = [receipt.input_tokens / BUDGET for receipt in receipts]
    cold, *later = (receipt.timings["first_token_s"] for receipt in receipts)
    notes = {"window": f"{statistics.fmean(fill):.0%} on average, least {min(fill):.1%}"}
    notes |= {"cuts": len({receipt.dropped for receipt in receipts}) - 1}
    notes |= {"distinct replies": len({reply.content for reply in replies})}
    result = Result(seconds, notes | {"first token": f"{duration(cold)} cold, worst later {duration(max(later))}"})
    result.first_tokens = cold, max(later)
    return result


def langchain(pause=0, on_server=False):
    from turnchain import History
    from turnchain.langchain import Assemble, ChatLlamaCpp, Trim, key

    with peers.server("-c", WINDOW) if on_server else nullcontext() as server:
        source = {"base_url": server.url} if server else {"model_path": gguf(), "n_threads": THREADS}
        llm = ChatLlamaCpp(**source, n_ctx=WINDOW, max_tokens=REPLY, model_kwargs=CHAT)
        chain, history = Assemble(key("history"), key("question")) | Trim(llm) | llm, conversation(EARLIER)
        llm.invoke("Hi", max_tokens=1)

        def ask(text):
            nonlocal history
            history += History([text, chain.invoke({"history": history, "question": text})])

        seconds = run_turns(ask, TURNS, pause)
    return ours(seconds, history)


def llamaindex():
    from llama_index.core.chat_engine import SimpleChatEngine

    from turnchain.llamaindex import HistoryMemory, LlamaCPP

    settings = CHAT | {"n_threads": THREADS}
    llm = LlamaCPP(model_path=gguf(), context_window=WINDOW, max_new_tokens=REPLY, model_kwargs=settings)
    memory = HistoryMemory.from_defaults(conversation(EARLIER), llm)
    llm.complete("Hi", max_tokens=1)
    seconds = run_turns(SimpleChatEngine.from_defaults(llm=llm, memory=memory).chat, TURNS)
    return ours(seconds, memory.history)


def sliding(answer, turns):
    from langchain_core.messages import AIMessage, HumanMessage

    messages, window = conversation(EARLIER).to_langchain(), peers.sliding_window(BUDGET - 1)

    def ask(text):
        messages.append(HumanMessage(text))
        messages.append(AIMessage(answer(window(messages))))

    return Result(run_turns(ask, turns))


def community(turns):
    llm = peers.community(WINDOW, max_tokens=REPLY)
    return sliding(lambda messages: llm.invoke(messages, **CHAT).text, turns)


def server(turns, *arguments):
    with peers.server_chat("-c", WINDOW, *arguments) as ask:
        return sliding(lambda messages: ask(peers.as_openai(messages), REPLY, **CHAT), turns)


def run(report):
    report.section("The long chat, per turn")
    chain = report.run("turnchain, `Assemble \\| Trim \\| ChatLlamaCpp`", langchain)
    engine = report.run("turnchain, `SimpleChatEngine` and `HistoryMemory`", llamaindex)

    def reusing(label, *arguments):
        return report.run(f"llama-server `--cache-reuse 64` {label}", server, TURNS, *REUSE, *arguments).mean

    shifting = min(reusing("`-fa on`", "-fa", "on"), reusing("`-fa off`", "-fa", "off"))
    paused = report.run("turnchain, LangChain, 10 s pauses", langchain, 10)
    remote = report.run("turnchain, LangChain, on a default llama-server", langchain, 0, True)
    plain = report.run("default llama-server, sliding window", server, report.options.server_turns)
    theirs = report.run("`trim_messages` and langchain-community", community, report.options.community_turns)
    report.ratio("Long chat, LangChain, against langchain-community", theirs.mean, chain.mean, 10)
    report.ratio("Long chat, LlamaIndex, against langchain-community", theirs.mean, engine.mean, 10)
    report.ratio("Long chat against llama-server --cache-reuse", shifting, chain.mean, 1)
    report.ratio("Long chat with pauses against llama-server --cache-reuse", shifting, paused.mean, 2)
    report.ratio("Worst first token with pauses against a cold read", *paused.first_tokens, 5)
    report.ratio("Long chat on llama-server against a sliding window there", plain.mean, remote.mean, 6)
