"""Eight conversations of about 1,100 tokens that take turns. The cold first round is not counted."""

from benchmarks import peers
from benchmarks.harness import Result, timed
from benchmarks.material import LONG_REPLY, conversation, question

CHATS, EARLIER, WINDOW = 8, 5, 2048


def rounds(answer):
    chats, seconds = [conversation(EARLIER, 20 * number, LONG_REPLY).to_langchain() for number in range(CHATS)], []

    def ask(messages, text):
        messages.append(type(messages[0])(text))
        messages.append(type(messages[1])(answer(messages)))

    for turn in range(2):
        seconds += [timed(ask, messages, question(400 + CHATS * turn + n)) for n, messages in enumerate(chats)]
    return Result(seconds[CHATS:])


def ours(subject, settings):
    from turnchain.langchain import ChatLlamaCpp

    llm = ChatLlamaCpp(**subject.local | {"n_ctx": WINDOW}, max_tokens=LONG_REPLY, **settings)
    return rounds(lambda messages: llm.invoke(messages, **subject.chat).text)


def server(subject):
    with peers.server_chat("-c", CHATS * WINDOW, "-np", CHATS, *peers.BEST_KERNELS, path=subject.path) as ask:
        return rounds(lambda messages: ask(peers.as_openai(messages), LONG_REPLY, **subject.chat))


def run(report):
    for subject in report.subjects:
        report.section(f"Eight conversations taking turns on {subject.title}, per turn")
        exact = report.run("turnchain, LangChain", ours, subject, {})
        theirs = report.run("llama-server, 8 slots, the best kernels", server, subject)
        fast = report.run("turnchain, LangChain, `exact=False`", ours, subject, {"exact": False})
        name = f"Eight chats on {subject.title}"
        report.ratio(f"{name} against llama-server", theirs.median, exact.median, None)
        report.ratio(f"{name}, exact=False, against llama-server", theirs.median, fast.median, 1)
