import argparse
from importlib import import_module

from benchmarks.harness import Report

NAMES = [
    "trimming",
    "structured",
    "extraction",
    "tool_calls",
    "batch",
    "resume",
    "images",
    "recall",
    "answers",
    "summaries",
    "large_results",
    "embedding",
    "stream",
    "guesses",
    "many_chats",
    "shared_prompt",
    "features",
    "long_chat",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time turnchain against its peers, and print Markdown tables.")
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)}; by default all")
    for peer in ("community", "server"):
        parser.add_argument(
            f"--{peer}-turns", type=int, default=40, help="turns for a peer that re-reads its whole window"
        )
    parser.add_argument("--locomo", help="a folder of LoCoMo conversations, one JSON file each")
    parser.add_argument("--chart", help="draw the ratios into this PNG file")
    report = Report(options := parser.parse_args())
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    for name in options.names or NAMES:
        import_module(f"benchmarks.{name}").run(report)
    report.summary()
    if options.chart:
        import_module("benchmarks.chart").draw(report.ratios, options.chart)
