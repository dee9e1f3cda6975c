"""Sixteen prompts of 128 output tokens, new ones on each run."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks import floor, peers
from benchmarks.harness import Result, timed
from benchmarks.material import LONG_REPLY, passage
from turnchain import Model

WIDTH = 16


def prompts(run):
    return [f"Explain: {passage(8, WIDTH * run + n)}" for n in range(WIDTH)]


def runs(answer_all, count):
    """The first batch is two tokens long, and warms up."""
    answer_all(prompts(0), 2)
    return Result([timed(answer_all, prompts(run + 1), LONG_REPLY) for run in range(count)])


def ours(subject, count, settings):
    from turnchain.langchain import ChatLlamaCpp

    llm = ChatLlamaCpp(**subject.local, temperature=0, model_kwargs=settings | {"logit_bias": subject.endless})
    answers = []
    result = runs(lambda texts, tokens: answers.extend(llm.batch(texts, max_tokens=tokens)), count)
    result.notes["replayable"] = (
        f"{sum(a.response_metadata['receipt']['replayable'] for a in answers)} of {len(answers)}"
    )
    return result


def server(subject, count, *arguments):
    options = ("-c", WIDTH * 256, "-np", WIDTH, *arguments)
    with peers.server_chat(*options, path=subject.path) as ask, ThreadPoolExecutor(WIDTH) as pool:

        def answer_all(texts, tokens):
            list(
                pool.map(
                    lambda text: ask([{"role": "user", "content": text}], tokens, logit_bias=subject.endless), texts
                )
            )

        return runs(answer_all, count)


def run(report):
    for subject in report.subjects:
        count = report.size(2, 1)
        report.section(f"Sixteen prompts through `batch` on {subject.title}")
        exact = report.run("turnchain, LangChain", ours, subject, count, {})
        tuned = report.run("llama-server, 16 slots, the best kernels", server, subject, count, *peers.BEST_KERNELS)
        fast = report.run("turnchain, LangChain, `exact=False`", ours, subject, count, {"exact": False})
        best = tuned.mean
        if not report.options.quick:
            best = min(best, report.run("llama-server, 16 slots", server, subject, count).mean)
        model = Model(subject.path)
        shared = model.count("Explain:")
        report.run(
            floor.LABEL, floor.floor, subject, shared - 5, model.count(prompts(1)[0]) - shared + 5, LONG_REPLY, WIDTH, 1
        )
        report.ratio(f"Batch on {subject.title} against llama-server", best, exact.mean, 0.95)
        report.ratio(f"Batch on {subject.title}, exact=False, against llama-server", best, fast.mean, 1.1)
