"""How often recall puts all of a question's evidence in a 4,096-token window, and what it costs a turn."""

import itertools
import statistics

from benchmarks import locomo
from benchmarks.harness import Result, timed
from benchmarks.material import THREADS
from tests.support import trained
from turnchain import Embedder, History, Model, Recall

WINDOW, REPLY, RECALL, TURNS = 4096, 64, 600, 60


def has_evidence(model, conversation, question, recall):
    """A message that is quoted only in part does not count."""
    window = model.trim(conversation.history + question.text, recall=recall)
    assert window.tokens <= WINDOW - REPLY
    shown = " ".join(" ".join(message.content for message in window.history).replace("\n> ", " ").split())
    return all(" ".join(conversation.history[at].content.split()) in shown for at in question.evidence)


def evidence(model, conversations):
    embedder = Embedder(trained.path("minilm"), n_threads=THREADS)
    ways = {"the window alone": None, "by words": RECALL, "by words and MiniLM": Recall(RECALL, embedder)}
    names = [f"{one.name} ({len(one.questions)})" for one in conversations]
    print(f"\n### Evidence in the prompt\n\n| Recall | All | {' | '.join(names)} |\n" + "|---" * (len(names) + 2) + "|")
    for label, recall in ways.items():
        found = [[has_evidence(model, one, question, recall) for question in one.questions] for one in conversations]
        shares = [f"{statistics.fmean(some):.1%}" for some in (list(itertools.chain(*found)), *found)]
        print(f"| {label} | {' | '.join(shares)} |", flush=True)


def cost(report, model, conversations, size):
    """Each turn's trim with recall, less the same trim without. The conversations repeat to reach `size`."""
    said = itertools.cycle(message.content for one in conversations for message in one.history)
    history = History([(("user", "assistant")[number % 2], f"{next(said)} {number}") for number in range(size)])
    first = timed(model.trim, history + "Hello?", recall=RECALL)
    added = []
    for question in [question for one in conversations for question in one.questions[:TURNS]][:: len(conversations)]:
        history += question.text
        with_recall = timed(model.trim, history, recall=RECALL)
        added.append(with_recall - timed(model.trim, history, budget=WINDOW - REPLY - RECALL))
        history = history.append("assistant", next(said))
    report.show(f"{size:,} messages", Result(added, {"first turn in a process": f"{first:.2f} s"}))


def run(report):
    if not report.options.locomo:
        return print("\nrecall needs --locomo FOLDER.")
    conversations = locomo.conversations(report.options.locomo)
    model = Model(trained.path("granite"), n_ctx=WINDOW, max_tokens=REPLY)
    evidence(model, conversations)
    report.section("What recall by words adds to a turn")
    for size in (1000, 100_000):
        cost(report, model, conversations, size)
