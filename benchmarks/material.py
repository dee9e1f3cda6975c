"""What every contender is given: one model, one thread count, and English prose from Python's own manual."""

import re
from functools import cache
from pydoc_data.topics import topics

import psutil

from turnchain import History, Model
from turnchain.cli.starter import starter_model

THREADS = psutil.cpu_count(logical=False)
REPLY = 32
# Bans the starter's ending tokens, so that every reply has its full length.
ENDLESS = {0: -100, 2: -100}
# Sampled more tightly, the starter falls into giving one reply on every turn, which flatters whoever guesses ahead.
CHAT = {"temperature": 1.5, "top_k": 40, "top_p": 1, "min_p": 0, "logit_bias": ENDLESS}


@cache
def gguf():
    return str(starter_model())


@cache
def _prose():
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    text = " ".join(p for p in paragraphs if len(p) > 150 and not re.search(r"[=|>*\[]|--", p))
    model = Model(gguf())
    return [model.engine().vocabulary.piece(token) for token in model.tokenize(text.encode("ascii", "ignore").decode())]


def passage(tokens, number):
    """The `number`th stretch of `tokens` tokens. Once the prose runs out it repeats, shifted, so no two are alike."""
    pieces = _prose()
    start = (number * 61 + number * 61 // len(pieces)) % (len(pieces) - tokens)
    return b"".join(pieces[start : start + tokens]).decode().strip()


def question(number):
    return passage(55, number) + " What does this mean?"


def conversation(turns, first=0):
    pairs = ((("user", question(2 * n)), ("assistant", passage(REPLY, 2 * n + 1))) for n in range(first, first + turns))
    return History([message for pair in pairs for message in pair])
