import argparse
from importlib import import_module

from benchmarks.harness import Report
from benchmarks.material import SUBJECTS

QUICK = ["long_chat", "depth", "labels", "batch", "guesses"]
NAMES = [
    *QUICK,
    *("rag", "agent", "many_chats", "resume", "stream", "shared_prompt"),
    *("tool_calls", "extraction", "structured", "images"),
    *("recall", "answers", "summaries", "large_results", "embedding"),
    *("trimming", "features", "interfaces"),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time turnchain against its peers, and print Markdown tables.")
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--quick", action="store_true", help=f"fewer runs and peers; by default of {', '.join(QUICK)}")
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=["granite"], help="the models to time")
    parser.add_argument("--locomo", help="a folder of LoCoMo conversations, one JSON file each")
    parser.add_argument("--chart", help="draw the ratios into this PNG file")
    report = Report(options := parser.parse_args())
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    for name in options.names or (QUICK if options.quick else NAMES):
        import_module(f"benchmarks.{name}").run(report)
    report.summary()
    if options.chart:
        import_module("benchmarks.chart").draw(report.ratios, options.chart)
