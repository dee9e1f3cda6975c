"""Input past a limit is refused within a cap on memory and processor time, which the operating system enforces."""

import tracemalloc

import pytest

from tests.support.samples import chat, python
from turnchain import History

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from turnchain import History, Message, TurnchainError
from turnchain.prompt.request import Prompt
from turnchain.prompt.template import ChatTemplate
def render(source, text="Hi"): ChatTemplate(source).render(Prompt(messages=History(text)))
try: exec(sys.argv[1])
except TurnchainError as error: print(error)
"""
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
CASES = {
    "endless file": ("History.load('/dev/zero')", "256 MiB"),
    "endless messages": ("import itertools; History(itertools.repeat(Message('user', 'x')))", "1,000,000 messages"),
    "nested json": ("History.from_json('[' * 10**7)", "nested"),
    "list inside itself": ("loop = []; loop.append(loop); History.of(loop)", "nest"),
    "huge prompt": (
        "render('{% for m in messages %}{{ m.content }}{% endfor %}', 'x' * 10**8)",
        "4,194,304 characters",
    ),
    "silent loop": (f"render({LOOPS.replace('BODY', '')!r})", "more than 3 seconds"),
    "talking loop": (f"render({LOOPS.replace('BODY', 'text ')!r})", "4,194,304 characters"),
    "doubling": (
        """render('{% set n = namespace(s="x") %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}')""",
        "4,194,304",
    ),
    "repeating": ("""render('{{ "x" * 10000000000 }}')""", "4,194,304"),
    "padding": ("""render('{{ "x" | center(10000000000) }}{{ "x".ljust(10000000000) }}')""", "4,194,304"),
    "power": ("render('{{ 9 ** 999999999 }}')", "4,194,304"),
    "recursion": (
        "render('{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}')",
        "more than 3 seconds",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_quickly(name):
    code, reason = CASES[name]
    assert reason in python(CAPPED, code)


@pytest.mark.slow
def test_ten_times_the_messages_take_about_ten_times_the_memory(tmp_path):
    def peak(turns):
        chat(turns).save(tmp_path / "chat.json")
        tracemalloc.start()
        assert History.load(tmp_path / "chat.json").to_json()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(10_000) < 11 * peak(1000)
