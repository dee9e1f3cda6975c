"""The first token of a 3,500-token chat in a new process, loading the model included."""

import tempfile

from benchmarks.harness import Result, timed
from benchmarks.material import THREADS, conversation, gguf, question
from turnchain import Model


def first_token(folder, turn):
    history, text = conversation(34 + turn), question(2 * (34 + turn))
    with Model(gguf(), n_ctx=4096, n_threads=THREADS, cache_dir=folder, max_tokens=1) as model:
        return Result([timed(model.generate, text, history=history)])


def run(report):
    report.section("Resuming a 3,500-token chat in a new process")
    with tempfile.TemporaryDirectory() as folder:
        cold = report.run("cold", first_token, folder, 0)
        warm = sorted(report.run(f"from disk, turn {turn}", first_token, folder, turn).median for turn in (1, 2, 3))
    report.ratio("Resume from disk against cold", cold.median, warm[1], 10)
