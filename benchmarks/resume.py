"""The first token of a chat that nearly fills the window, in a new process, loading the model included."""

import tempfile

from benchmarks.harness import Result, timed
from benchmarks.material import conversation, question
from turnchain import Model


def first_token(subject, folder, turn):
    earlier = subject.window // 128 + turn
    history, text = conversation(earlier), question(2 * earlier)
    with Model(**subject.local, cache_dir=folder, max_tokens=1) as model:
        return Result([timed(model.generate, text, history=history)], {"prompt": model.count(history + text)})


def run(report):
    for subject in report.subjects:
        report.section(f"Resuming a chat in a new process on {subject.title}")
        with tempfile.TemporaryDirectory() as folder:
            cold = report.run("cold", first_token, subject, folder, 0)
            warm = [report.run(f"from disk, turn {turn}", first_token, subject, folder, turn) for turn in (1, 2, 3)]
        middle = sorted(result.median for result in warm)[1]
        report.ratio(f"Resume from disk on {subject.title} against cold", cold.median, middle, 10)
