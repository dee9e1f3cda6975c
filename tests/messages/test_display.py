from rich.console import Console

from tests.support.samples import SHOTS, chat
from turnchain import assemble, pin, trim

HOSTILE = "\x1b[2J[bold red]<script>alert(1)</script>\u202e"
WINDOW = trim(assemble(pin(SHOTS), chat(500), HOSTILE), 120)


def test_the_terminal_shows_every_status_and_no_raw_control_text():
    (console := Console(record=True, width=140)).print(WINDOW)
    text = console.export_text()
    assert all(word in text for word in ("kept", "pinned", "dropped", "█", "more", r"\x1b[2J[bold red]"))
    assert "\x1b" not in text and "\u202e" not in text
    assert len(text.splitlines()) < 60


def test_a_notebook_shows_text_as_text():
    page = WINDOW._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page


def test_a_bare_history_marks_its_counts_as_estimates():
    assert ">~" in SHOTS._repr_html_() and ">~" not in WINDOW._repr_html_()
