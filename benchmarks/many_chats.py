"""Eight conversations of 1,500 tokens that take turns."""

from benchmarks import peers
from benchmarks.harness import Result, timed
from benchmarks.material import CHAT, REPLY, THREADS, conversation, gguf, question

CHATS, WINDOW = 8, 2048


def rounds(answer, untimed, measured):
    chats, seconds = [conversation(14, 20 * number).to_langchain() for number in range(CHATS)], []

    def ask(messages, text):
        messages.append(type(messages[0])(text))
        messages.append(type(messages[1])(answer(messages)))

    for turn in range(untimed + measured):
        seconds += [timed(ask, messages, question(400 + CHATS * turn + n)) for n, messages in enumerate(chats)]
    return Result(seconds[CHATS * untimed :])


def ours():
    from turnchain.langchain import ChatLlamaCpp

    llm = ChatLlamaCpp(model_path=gguf(), n_ctx=WINDOW, n_threads=THREADS, max_tokens=REPLY)
    return rounds(lambda messages: llm.invoke(messages, **CHAT).text, 1, 2)


def community():
    llm = peers.community(WINDOW, max_tokens=REPLY)
    # It keeps nothing between conversations, so a first round would warm nothing.
    return rounds(lambda messages: llm.invoke(messages, **CHAT).text, 0, 1)


def server():
    with peers.server_chat("-c", CHATS * WINDOW, "-np", CHATS) as ask:
        return rounds(lambda messages: ask(peers.as_openai(messages), REPLY, **CHAT), 1, 2)


def run(report):
    report.section("Eight conversations taking turns, per turn")
    mine = report.run("turnchain, LangChain", ours)
    report.ratio(
        "Eight chats against langchain-community", report.run("langchain-community", community).median, mine.median, 4
    )
    report.ratio("Eight chats against llama-server", report.run("llama-server, 8 slots", server).median, mine.median, 1)
