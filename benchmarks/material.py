"""What every contender is given: the models, one thread count, and English prose from Python's own manual."""

import re
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

from tests.support import trained
from turnchain import History, Model
from turnchain.cli.starter import starter_model
from turnchain.engines.local.cores import usable_cores

THREADS = usable_cores()
REPLY, LONG_REPLY = 32, 128
# Bans the starter's ending tokens, so that every reply has its full length.
ENDLESS = {0: -100, 2: -100}
# Sampled more tightly, small models fall into giving one reply on every turn, which flatters whoever guesses ahead.
CHAT = {"temperature": 1.5, "top_k": 40, "top_p": 1, "min_p": 0, "logit_bias": ENDLESS}


@dataclass(frozen=True)
class Subject:
    """A trained model to time."""

    title: str
    path: str
    window: int
    endless: dict[int, int]
    """Bans its ending tokens."""

    @property
    def chat(self):
        return CHAT | {"logit_bias": self.endless}

    @property
    def local(self):
        return {"model_path": self.path, "n_ctx": self.window, "n_threads": THREADS}


SUBJECTS = {"granite": ("Granite", 4096), "smollm2": ("the 1.7B", 2048)}


@cache
def subject(name):
    (title, window), path = SUBJECTS[name], str(trained.fetch(name))
    return Subject(title, path, window, dict.fromkeys(Model(path).engine().vocabulary.endings, -100))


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


def conversation(turns, first=0, reply=REPLY):
    pairs = ((("user", question(2 * n)), ("assistant", passage(reply, 2 * n + 1))) for n in range(first, first + turns))
    return History([message for pair in pairs for message in pair])
