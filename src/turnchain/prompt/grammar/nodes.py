"""The parts of a grammar, in neither dialect. `lark` writes them for llguidance, and `gbnf` for llama.cpp."""

import string
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Chars:
    """One character: any of `members`, or if `negated` any other."""

    members: str
    negated: bool = False


@dataclass(frozen=True, eq=False)
class Series:
    parts: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Choice:
    options: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    part: Node
    least: int = 0
    most: int | None = None


@dataclass(frozen=True, eq=False)
class Word:
    """A whole string, number or key, made of text, Chars, Series, Choice and Repeat alone.

    llguidance matches a word fast, but takes the longest and never backs up. So markup is left outside of words.
    """

    body: Node


@dataclass(eq=False)
class Rule:
    """A part that is written once, however often it is used. Its body may be set later, and may refer to it."""

    body: Node = ""


@dataclass(frozen=True, eq=False)
class Until:
    """Any text, up to and including the first `end`."""

    end: str


@dataclass(frozen=True, eq=False)
class Watch:
    """Any text, which may stop anywhere. Once it holds a trigger, what belongs to that trigger must follow."""

    triggers: dict[str, Node]


@dataclass(frozen=True, eq=False)
class AnyOrder:
    """Each of `required` once, each of `optional` at most once, and any number of `other`."""

    required: tuple[Rule, ...]
    optional: tuple[Rule, ...]
    other: Rule | None
    separator: Node

    @property
    def members(self) -> tuple[Rule, ...]:
        return self.required + self.optional

    def counted(self) -> Node:
        """A looser form, for more members than a dialect can keep track of: only their number is held."""
        member = Rule(either(*self.members, *filter(None, [self.other])))
        return listed(member, self.separator, len(self.required), None if self.other else len(self.members))


Node = str | Chars | Series | Choice | Repeat | Word | Rule | Until | Watch | AnyOrder

# llama.cpp refuses to count much further.
_MOST_COUNTED = 1000
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"


def series(*parts: Node) -> Node:
    kept = tuple(part for part in parts if part != "")
    return Series(kept) if len(kept) > 1 else kept[0] if kept else ""


def either(*options: Node) -> Node:
    return options[0] if len(options) == 1 else Choice(options)


def optional(part: Node) -> Node:
    return Repeat(part, 0, 1) if part != "" else ""


def listed(item: Node, separator: Node, least: int = 0, most: int | None = None) -> Node:
    if most == 0:
        return ""
    most_more = None if most is None or most > _MOST_COUNTED else most - 1
    more = Repeat(Rule(series(separator, item)), min(max(least - 1, 0), _MOST_COUNTED), most_more)
    items = item if most == 1 else series(item, more)
    return items if least else optional(items)


def space(most: int) -> Node:
    """Optional white space. It has a bound, or a weak model might write nothing else."""
    return Repeat(Chars(" \n\t"), 0, most)


DIGITS = Repeat(Chars(string.digits), 1)
NAME = Repeat(Chars(_NAME_CHARACTERS), 1)


def name_other_than(names: Iterable[str]) -> Node:
    names = set(names)
    rules = {name[:length]: Rule() for name in sorted(names) for length in range(len(name) + 1)}
    followers = dict.fromkeys(rules, "")
    for prefix in filter(None, rules):
        followers[prefix[:-1]] += prefix[-1]
    rest = Rule(optional(NAME))
    for prefix, rule in rules.items():
        departure = Chars("".join(c for c in _NAME_CHARACTERS if c not in followers[prefix]))
        options = [series(c, rules[prefix + c]) for c in followers[prefix]] + [series(departure, rest)]
        rule.body = optional(either(*options)) if prefix and prefix not in names else either(*options)
    return rules.get("", NAME)
