"""Runs the tests in several processes, each on cores of its own: llama.cpp crawls when its threads compete."""

import os

MOST = 4


def count():
    """None (0) where a process cannot be held to its cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return min(cores, MOST) if cores > 1 else 0


def keep_to_own_cores(number, workers):
    cores = sorted(os.sched_getaffinity(0))
    own = cores[number % len(cores) :: workers]
    os.sched_setaffinity(0, own)
    # llama-server counts the machine's cores, not those that it may use.
    os.environ["LLAMA_ARG_THREADS"] = str(len(own))
