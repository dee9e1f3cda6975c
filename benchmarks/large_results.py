"""An agent on Granite reads 30 files of 30 KB in a 2,048-token window, and is then asked about its first turn."""

import asyncio
import time

from benchmarks.harness import Result
from tests.support import agents, trained

CALLS = 30


def whole_job(framework):
    start = time.perf_counter()
    history = asyncio.run(framework(trained.path("granite"), [agents.read_file], agents.turns(CALLS), recall=300))
    receipts = [message.receipt for message in history if message.receipt]
    notes = {
        "results kept whole": sum(len(message.content) == agents.FILE_SIZE for message in history),
        "largest prompt": max(receipt.input_tokens for receipt in receipts),
        "first turn dropped": 0 in receipts[-1].dropped,
        "and recalled": any(excerpt.position == 0 for excerpt in receipts[-1].recalled),
        "last answer": repr(history[-1].content[:80]),
    }
    return Result([time.perf_counter() - start], notes)


def run(report):
    report.section("An agent that reads 30 large files")
    report.run("`create_agent` with `TrimMiddleware(recall=300)`", whole_job, agents.in_langchain)
    report.run("`FunctionAgent` with `HistoryMemory(recall=300)`", whole_job, agents.in_llamaindex)
