"""Sixteen prompts of 128 output tokens, none of them cached."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import floor, peers
from benchmarks.harness import Result, timed
from benchmarks.material import LONG_REPLY, passage
from turnchain import Model

WIDTH = 16


def prompts(run):
    return [f"Explain: {passage(8, WIDTH * run + n)}" for n in range(WIDTH)]


def second_batch(answer_all):
    """The first batch is two tokens long, and warms up."""
    answer_all(prompts(0), 2)
    return Result([timed(answer_all, prompts(1), LONG_REPLY)])


def ours(subject, settings):
    from turnchain.langchain import ChatLlamaCpp

    llm = ChatLlamaCpp(**subject.local, temperature=0, model_kwargs=settings | {"logit_bias": subject.endless})
    answers = []
    result = second_batch(lambda texts, tokens: answers.extend(llm.batch(texts, max_tokens=tokens)))
    result.notes["replayable"] = (
        f"{sum(a.response_metadata['receipt']['replayable'] for a in answers)} of {len(answers)}"
    )
    return result


def server(subject, *arguments):
    options = ("-c", WIDTH * 256, "-np", WIDTH, *arguments)
    with peers.server_chat(*options, path=subject.path) as ask, ThreadPoolExecutor(WIDTH) as pool:

        def answer_all(texts, tokens):
            list(
                pool.map(
                    lambda text: ask([{"role": "user", "content": text}], tokens, logit_bias=subject.endless), texts
                )
            )

        return second_batch(answer_all)


def run(report):
    for subject in report.subjects:
        report.section(f"Sixteen prompts through `batch` on {subject.title}")
        contenders = {
            "turnchain, LangChain": partial(ours, subject, {}),
            "llama-server, 16 slots, the best kernels": partial(server, subject, *peers.BEST_KERNELS),
            "turnchain, LangChain, `exact=False`": partial(ours, subject, {"exact": False}),
        }
        exact, tuned, fast = report.run_in_turns(report.size(4, 1), contenders)
        best = tuned.mean
        if not report.options.quick:
            best = min(best, report.run("llama-server, 16 slots", server, subject).mean)
        model = Model(subject.path)
        shared = model.count("Explain:")
        report.run(
            floor.LABEL, floor.floor, subject, shared - 5, model.count(prompts(1)[0]) - shared + 5, LONG_REPLY, WIDTH, 1
        )
        report.ratio(f"Batch on {subject.title} against llama-server", best, exact.mean, 0.95)
        report.ratio(f"Batch on {subject.title}, exact=False, against llama-server", best, fast.mean, 1.1)
