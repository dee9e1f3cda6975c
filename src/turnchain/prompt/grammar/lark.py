"""Writes a grammar in llguidance's Lark dialect."""

import json

from turnchain.prompt.grammar.nodes import AnyOrder, Chars, Choice, Node, Repeat, Rule, Series, Until, Word
from turnchain.prompt.grammar.writer import Named, Writer, character_class, escaped, quantifier

# A rule's parameter has this many bits.
_MOST_TRACKED = 64


def to_lark(root: Node) -> str:
    writer = _Lark()
    return "\n".join([f"start: {writer.expression(root)}", *writer.definitions()])


class _Lark(Writer):
    def text(self, text: str) -> str:
        # One lexeme a character. Whole, "\n</calls>" would swallow the start of "\n" "<call>".
        return " ".join(json.dumps(character, ensure_ascii=False) for character in text) or '""'

    def chars(self, chars: Chars) -> str:
        return f"/{character_class(chars)}/"

    def define(self, name: str, node: Named) -> list[str]:
        match node:
            case Rule():
                return [f"{name}: {self.expression(node.body)}"]
            case Word():
                return [f"{name}: /{_regex(node.body)}/"]
            case Until():
                return [f"{name}[lazy]: /(?s:.*){_regex(node.end)}/"]
            case AnyOrder() if len(node.members) > _MOST_TRACKED:
                return [f"{name}: {self.expression(node.counted())}"]
            case AnyOrder():
                return self._any_order(name, node)
        raise TypeError("In process the reader watches for calls, so no grammar has to.")

    def _any_order(self, name: str, node: AnyOrder) -> list[str]:
        """The parameter of `rest` has a bit for each member that has been written."""
        rest, separator = f"{name}_rest", self.expression(node.separator)
        starts = [] if node.required else ['""']
        steps = [f'"" %if is_ones([0:{len(node.required)}])' if node.required else '""']
        for bit, member in enumerate(map(self.expression, node.members)):
            starts.append(f"{member} {rest}::{1 << bit:#x}")
            steps.append(f"{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})")
        if node.other:
            starts.append(f"{self.expression(node.other)} {rest}::0x0")
            steps.append(f"{separator} {self.expression(node.other)} {rest}::_")
        return [f"{name}: {' | '.join(starts)}", f"{rest}::_: {' | '.join(steps)}"]


def _regex(node: Node) -> str:
    match node:
        case str():
            return "".join(map(escaped, node))
        case Chars():
            return character_class(node)
        case Series():
            return "".join(map(_regex, node.parts))
        case Choice():
            return f"(?:{'|'.join(map(_regex, node.options))})"
        case Repeat():
            return f"(?:{_regex(node.part)}){quantifier(node)}"
    raise TypeError(f"A word cannot hold a {type(node).__name__}.")
