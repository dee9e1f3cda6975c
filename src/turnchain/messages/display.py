"""Draws a conversation as one bar per message, for terminals and notebooks."""

import html
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from turnchain.messages.chain import weight
from turnchain.messages.indices import Indices
from turnchain.messages.message import Message

_EDGE_ROWS = 20
_PREVIEW = 200
_FADED = ("dropped", "")
# Control characters drive terminals, and direction overrides reorder what stands around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COLOURS = {"kept": "#2e8b57", "pinned": "#3f74d6", "shortened": "#d9822b", "recalled": "#9457c9", "dropped": "#8a8a8a"}


def printable(text: str) -> str:
    """`text` with everything that a terminal would obey written as an escape."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


@dataclass(frozen=True)
class Bars:
    """A picture of `messages`. With no `cost`, tokens are estimated from size and shown with a tilde."""

    messages: Sequence[Message]
    edited: Mapping[str, Indices] = field(default_factory=dict)
    """The messages that were shortened, recalled or dropped. The first status that holds a message is shown."""
    cost: Callable[[Message], int] | None = None
    title: str = ""
    summary: str = ""

    def rows(self) -> Iterator[dict[str, Any]]:
        """The opening, the end and each edge of a cut; the long runs between them are left out."""
        count = len(self.messages)
        cuts = self.edited.get("dropped", Indices()).ranges[:_EDGE_ROWS]
        edges = [(edge - 3, edge + 3) for span in cuts for edge in span]
        changed = [span for name in ("shortened", "recalled") for span in self.edited.get(name, Indices()).ranges]
        shown = Indices([(0, _EDGE_ROWS), (count - _EDGE_ROWS, count), *edges, *changed]).shifted(0)
        return (self.row(index) for index in shown if index < count)

    def row(self, index: int) -> dict[str, Any]:
        message = self.messages[index]
        statuses = (status for status, indices in self.edited.items() if index in indices)
        return {
            "index": index,
            "role": message.role,
            "status": next(statuses, "pinned" if message.pinned else "kept"),
            "partial": message.partial,
            "tokens": self.cost(message) if self.cost else weight(message) // 4,
            "text": " ".join(filter(None, ["[image]" * len(message.images), message.all_text])),
        }

    def _lines(self) -> Iterator[tuple[list[str], float, str]]:
        """Each line's cells, its bar as a share of the longest, and its colour."""
        rows, previous = list(self.rows()), -1
        longest = max([1, *(row["tokens"] for row in rows)])
        for row in rows:
            if skipped := row["index"] - previous - 1:
                yield ["", "", "", "", f"… {skipped:,} more"], 0, _COLOURS["dropped"]
            previous = row["index"]
            text = "[cut off] " * row["partial"] + printable(" ".join(row["text"][:_PREVIEW].split()))
            tokens = f"{'' if self.cost else '~'}{row['tokens']:,}"
            cells = [str(row["index"]), row["role"], row["status"], tokens, text]
            yield cells, row["tokens"] / longest, _COLOURS[row["status"]]
        if self.summary:
            yield ["", "", "summary", "", printable(" ".join(self.summary.split()))], 0, _COLOURS["recalled"]

    @property
    def _heading(self) -> str:
        return self.title or f"{len(self.messages):,} messages"

    def __rich__(self) -> Any:
        from rich.table import Column, Table
        from rich.text import Text

        table = Table(
            Column("#", justify="right"),
            "role",
            "status",
            Column("tokens", justify="right"),
            Column(width=16),
            Column("text", no_wrap=True, ratio=1),
            title=Text(self._heading),
            title_justify="left",
            box=None,
            expand=True,
        )
        for cells, share, colour in self._lines():
            faded = cells[2] in _FADED
            bar = Text(("░" if faded else "█") * max(round(share * 16), share > 0), style=colour)
            table.add_row(*cells[:4], bar, Text(cells[4]), style="dim" if faded else None)
        return table

    def _repr_html_(self) -> str:
        lines = []
        for cells, share, colour in self._lines():
            *facts, text = map(html.escape, cells)
            bar = f'<div style="width:{share * 160:.0f}px;height:.8em;background:{colour}"></div>'
            # Notebooks run MathJax over output, and would typeset a message's dollar signs.
            lines.append(
                f'<tr style="opacity:{0.55 if cells[2] in _FADED else 1}">'
                + "".join(f'<td style="padding:0 .5em">{cell}</td>' for cell in (*facts, bar))
                + '<td style="text-align:left;max-width:40em;overflow:hidden;text-overflow:ellipsis;'
                + f'white-space:nowrap"><code style="background:none">{text}</code></td></tr>'
            )
        header = "".join(f"<th>{name}</th>" for name in ("#", "role", "status", "tokens", "", "text"))
        caption = f'<caption style="text-align:left">{html.escape(self._heading)}</caption>'
        return f"<table>{caption}<tr>{header}</tr>{''.join(lines)}</table>"


class Drawable:
    """Shows itself as bars under `rich.print` and in a notebook."""

    __slots__ = ()

    def bars(self) -> Bars:
        raise NotImplementedError

    def __rich__(self) -> Any:
        return self.bars().__rich__()

    def _repr_html_(self) -> str:
        return self.bars()._repr_html_()

    def show(self) -> None:
        """Print each message's tokens as a bar."""
        import rich

        rich.print(self)
