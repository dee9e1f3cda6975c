"""A chat that starts past a full window: 60-token questions, 128-token replies. The cold first turn is not counted."""

import statistics
import time

from benchmarks import floor, peers
from benchmarks.harness import Result, duration, timed
from benchmarks.material import LONG_REPLY, THREADS, conversation, question

EARLIER, PAUSE = 30, 10
# A cut comes about once for so many tokens of window, so this many turns hold one cut, and its fair share of the cost.
WINDOW_PER_TURN = 400
# Every turn costs the same for a peer that reads its whole window again.
TURNS_WITHOUT_CACHE = 2


def earlier():
    return conversation(EARLIER, reply=LONG_REPLY)


def run_turns(ask, turns, pause=0):
    seconds = []
    for text in [question(2 * (EARLIER + turn)) for turn in range(turns + 1)]:
        time.sleep(pause * bool(seconds))
        seconds.append(timed(ask, text))
    return Result(seconds[1:], {"cold turn": duration(seconds[0])})


def with_receipts(result, history):
    cold, *later = [message.receipt for message in history if message.receipt]
    first_tokens = [receipt.timings["first_token_s"] for receipt in later]
    result.depth = round(statistics.fmean(receipt.input_tokens for receipt in later))
    result.first_tokens = statistics.median(first_tokens), max(first_tokens)
    result.notes |= {
        "prompt": f"{result.depth:,} tokens",
        "read": f"{statistics.fmean(receipt.input_tokens - receipt.cached_tokens for receipt in later):.0f}",
        "cuts": len({receipt.dropped for receipt in [cold, *later]}) - 1,
        "first token": "median {}, worst {}".format(*map(duration, result.first_tokens)),
    }
    return result


def langchain(subject, turns, settings, pause=0):
    from turnchain import History
    from turnchain.langchain import Assemble, ChatLlamaCpp, Trim, key

    llm = ChatLlamaCpp(**subject.local, max_tokens=LONG_REPLY, model_kwargs=subject.chat | settings)
    chain, history = Assemble(key("history"), key("question")) | Trim(llm) | llm, earlier()
    llm.invoke("Hi", max_tokens=1)

    def ask(text):
        nonlocal history
        history += History([text, chain.invoke({"history": history, "question": text})])

    result = run_turns(ask, turns, pause)
    return with_receipts(result, history)


def llamaindex(subject, turns, settings):
    from llama_index.core.chat_engine import SimpleChatEngine

    from turnchain.llamaindex import HistoryMemory, LlamaCPP

    settings = subject.chat | {"n_threads": THREADS} | settings
    llm = LlamaCPP(
        model_path=subject.path, context_window=subject.window, max_new_tokens=LONG_REPLY, model_kwargs=settings
    )
    memory = HistoryMemory.from_defaults(earlier(), llm)
    llm.complete("Hi", max_tokens=1)
    result = run_turns(SimpleChatEngine.from_defaults(llm=llm, memory=memory).chat, turns)
    return with_receipts(result, memory.history)


def sliding(subject, answer, turns):
    from langchain_core.messages import AIMessage, HumanMessage

    messages, window = earlier().to_langchain(), peers.sliding_window(subject.window - LONG_REPLY - 1, subject.path)

    def ask(text):
        messages.append(HumanMessage(text))
        messages.append(AIMessage(answer(window(messages))))

    return run_turns(ask, turns)


def community(subject, turns):
    llm = peers.community(subject.window, model_path=subject.path, max_tokens=LONG_REPLY)
    return sliding(subject, lambda messages: llm.invoke(messages, **subject.chat).text, turns)


def server(subject, turns, *arguments):
    tokens_read = []
    with peers.server_answers("-c", subject.window, *arguments, path=subject.path) as ask:

        def answer(messages):
            whole = ask(peers.as_openai(messages), LONG_REPLY, **subject.chat)
            tokens_read.append(whole["timings"]["prompt_n"])
            return peers.text_of(whole)

        result = sliding(subject, answer, turns)
    result.notes["read"] = f"{statistics.fmean(tokens_read[1:]):.0f}"
    return result


def new_tokens(subject):
    """A question and its markup."""
    from turnchain import Model

    model = Model(subject.path)
    return model.count(["Hi", ("assistant", ""), question(2 * EARLIER)]) - model.count("Hi")


def without_pauses(report, subject, turns):
    fast = report.run("turnchain, LangChain, `exact=False`", langchain, subject, turns, {"exact": False})
    tuned = report.run("tuned llama-server, sliding window", server, subject, turns, *peers.TUNED)
    exact = report.run("turnchain, LangChain", langchain, subject, turns, {})
    new = new_tokens(subject)
    least = report.run(floor.LABEL, floor.floor, subject, fast.depth - new, new, LONG_REPLY, 1, 3)
    name = f"Long chat on {subject.title}"
    report.ratio(f"{name}, exact=False, against the tuned server", tuned.mean, fast.mean, 1.15)
    report.ratio(f"{name}, exact=False, against the floor", least.mean, fast.mean, 1 / 1.1)
    report.ratio(f"{name}, no pauses, against the tuned server", tuned.mean, exact.mean, None)
    return tuned, exact


def with_pauses(report, subject, turns, tuned):
    paused = report.run(f"turnchain, LangChain, {PAUSE} s pauses", langchain, subject, turns, {}, PAUSE)
    plain = report.run("default llama-server, sliding window", server, subject, TURNS_WITHOUT_CACHE)
    name = f"Long chat on {subject.title} with pauses"
    report.ratio(f"{name}, against the tuned server", tuned.mean, paused.mean, 1.1)
    report.ratio(f"{name}, against a default server", plain.mean, paused.mean, 6.5)
    report.ratio(f"{name}, the worst first token against the median", *paused.first_tokens, 0.5)


def through_other_frameworks(report, subject, turns, exact):
    report.run("turnchain, `SimpleChatEngine`, `exact=False`", llamaindex, subject, turns, {"exact": False})
    theirs = report.run("`trim_messages` and langchain-community", community, subject, TURNS_WITHOUT_CACHE)
    report.ratio(f"Long chat on {subject.title} against langchain-community", theirs.mean, exact.mean, None)


def run(report):
    for subject in report.subjects:
        turns = report.size(2, 1) * (subject.window // WINDOW_PER_TURN)
        report.section(f"The long chat on {subject.title}, per turn")
        tuned, exact = without_pauses(report, subject, turns)
        with_pauses(report, subject, turns, tuned)
        if not report.options.quick:
            through_other_frameworks(report, subject, turns, exact)
