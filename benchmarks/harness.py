"""Runs each contender in a process of its own, so that caches and peak memory are its own too."""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from benchmarks.material import subject


@dataclass
class Result:
    seconds: list[float]
    notes: dict = field(default_factory=dict)
    megabytes: float = 0

    @property
    def median(self):
        return statistics.median(self.seconds)

    @property
    def mean(self):
        return statistics.fmean(self.seconds)


def timed(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def repeat(function, times):
    """One call to warm up, and then `times` timed ones."""
    function()
    return [timed(function) for _ in range(times)]


def _with_memory(contender, arguments):
    result = contender(*arguments)
    # A llama-server has been waited for by now, so it counts among the children.
    peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    result.megabytes = max(peaks) / (2**20 if sys.platform == "darwin" else 2**10)
    return result


def _in_own_process(contender, *arguments):
    # A spawned process would start with this one's peak memory as its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_with_memory, contender, arguments).result()


def duration(seconds):
    for scale, unit in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if seconds >= scale or unit == "µs":
            return f"{seconds / scale:.3g} {unit}"


class Report:
    def __init__(self, options):
        self.options, self.ratios = options, []

    @property
    def subjects(self):
        return [subject(name) for name in self.options.models]

    def size(self, full, quick):
        return quick if self.options.quick else full

    def section(self, title):
        print(
            f"\n### {title}\n\n| Contender | Mean | Median (least to most) | Runs | Peak memory | Notes |\n"
            + "|---" * 6
            + "|"
        )

    def run(self, label, contender, *arguments):
        return self.show(label, _in_own_process(contender, *arguments))

    def run_in_turns(self, rounds, contenders):
        """For close races, where a drift in the machine's speed would otherwise fall on one contender."""
        totals = {label: Result([]) for label in contenders}
        for _ in range(rounds):
            for label, total in totals.items():
                result = _in_own_process(contenders[label])
                total.seconds += result.seconds
                total.notes = result.notes
                total.megabytes = max(total.megabytes, result.megabytes)
        return [self.show(label, total) for label, total in totals.items()]

    def show(self, label, result):
        spread = f"{duration(result.median)} ({duration(min(result.seconds))} to {duration(max(result.seconds))})"
        notes = "; ".join(f"{name} {value}" for name, value in result.notes.items())
        memory = f"{result.megabytes:,.0f} MB" if result.megabytes else ""
        print(
            f"| {label} | {duration(result.mean)} | {spread} | {len(result.seconds)} | {memory} | {notes} |", flush=True
        )
        return result

    def ratio(self, label, theirs, ours, target):
        self.ratios.append({"label": label, "ratio": theirs / ours, "target": target})

    def summary(self):
        print("\n### Ratios\n\n| Comparison | turnchain's speed | Target | |\n" + "|---" * 4 + "|")
        for row in self.ratios:
            if (target := row["target"]) is None:
                print(f"| {row['label']} | {row['ratio']:,.2f}x | | |")
            else:
                verdict = "met" if row["ratio"] >= target else "**missed**"
                print(f"| {row['label']} | {row['ratio']:,.2f}x | {target:.3g}x | {verdict} |")
