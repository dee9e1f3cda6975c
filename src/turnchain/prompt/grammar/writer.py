"""What both dialects do alike: name each rule once, and write series, choices and repeats."""

from abc import ABC, abstractmethod
from collections import deque
from itertools import groupby

from turnchain.prompt.grammar.nodes import AnyOrder, Chars, Choice, Node, Repeat, Rule, Series, Until, Watch, Word

Named = Rule | Word | Until | Watch | AnyOrder


class Writer(ABC):
    def __init__(self, prefix: str = "r") -> None:
        self._prefix = prefix
        self._names: dict[Named, str] = {}
        self._unwritten: deque[Named] = deque()

    @abstractmethod
    def text(self, text: str) -> str: ...

    @abstractmethod
    def chars(self, chars: Chars) -> str: ...

    @abstractmethod
    def define(self, name: str, node: Named) -> list[str]:
        """The lines that give `name` its meaning."""

    def expression(self, node: Node) -> str:
        match node:
            case str():
                return self.text(node)
            case Chars():
                return self.chars(node)
            case Series():
                return " ".join(map(self.expression, node.parts))
            case Choice():
                return f"({' | '.join(map(self.expression, node.options))})"
            case Repeat():
                return f"({self.expression(node.part)}){quantifier(node)}"
        if node not in self._names:
            self._names[node] = f"{self._prefix}{len(self._names)}"
            self._unwritten.append(node)
        return self._names[node]

    def definitions(self) -> list[str]:
        """The lines for every rule that has been referred to."""
        lines = []
        while self._unwritten:
            node = self._unwritten.popleft()
            lines += self.define(self._names[node], node)
        return lines


def quantifier(repeat: Repeat) -> str:
    signs = {(0, 1): "?", (0, None): "*", (1, None): "+"}
    return signs.get((repeat.least, repeat.most), f"{{{repeat.least},{repeat.most or ''}}}")


def escaped(character: str) -> str:
    """Both GBNF and llguidance's regular expressions read these escapes."""
    if character.isascii():
        return character if character.isalnum() else f"\\x{ord(character):02x}"
    return f"\\U{ord(character):08x}"


def character_class(chars: Chars) -> str:
    ranges = []
    for _, run in groupby(enumerate(sorted(set(chars.members))), lambda pair: ord(pair[1]) - pair[0]):
        first, *others = (escaped(character) for _, character in run)
        ranges.append(f"{first}-{others[-1]}" if others else first)
    return f"[{'^' * chars.negated}{''.join(ranges)}]"
