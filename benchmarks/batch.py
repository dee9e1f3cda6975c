"""Sixteen prompts of 64 output tokens, new ones on each run."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks import peers
from benchmarks.harness import Result, repeat
from benchmarks.material import ENDLESS, THREADS, gguf, passage

WIDTH, TOKENS, RUNS = 16, 64, 3


def runs(answer_all):
    batches = iter([[f"Explain: {passage(8, WIDTH * run + n)}" for n in range(WIDTH)] for run in range(RUNS + 1)])
    return repeat(lambda: answer_all(next(batches)), RUNS)


def ours(settings):
    from turnchain.langchain import ChatLlamaCpp

    llm = ChatLlamaCpp(
        model_path=gguf(), n_threads=THREADS, n_ctx=4096, max_tokens=TOKENS, temperature=0, model_kwargs=settings
    )
    answers = []
    result = Result(runs(lambda prompts: answers.extend(llm.batch(prompts, logit_bias=ENDLESS))))
    result.notes["replayable"] = (
        f"{sum(a.response_metadata['receipt']['replayable'] for a in answers)} of {len(answers)}"
    )
    result.texts = [answer.text for answer in answers]
    return result


def server():
    with peers.server_chat("-c", WIDTH * 256, "-np", WIDTH) as ask, ThreadPoolExecutor(WIDTH) as pool:
        return Result(
            runs(lambda prompts: list(pool.map(lambda p: ask([{"role": "user", "content": p}], TOKENS), prompts)))
        )


def run(report):
    report.section("Sixteen prompts through `batch`")
    together, alone = (
        report.run("turnchain, LangChain", ours, {}),
        report.run("the same, `parallel=1`", ours, {"parallel": 1}),
    )
    assert together.texts == alone.texts or not together.notes["replayable"].startswith(str(len(alone.texts)))
    report.run("the same, `parallel=1, speculate=False`", ours, {"parallel": 1, "speculate": False})
    report.run("`batch` with `flash_attn=False`", ours, {"flash_attn": False})
    report.ratio("Batch against one at a time", alone.median, together.median, 2.5)
    report.ratio(
        "Batch against llama-server", report.run("llama-server, 16 slots", server).median, together.median, 1.5
    )
