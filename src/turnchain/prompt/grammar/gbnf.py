"""Writes a grammar in llama.cpp's GBNF."""

import re

from turnchain.prompt.grammar.nodes import AnyOrder, Chars, Node, Rule, Until, Watch, Word
from turnchain.prompt.grammar.writer import Named, Writer, character_class, escaped

# GBNF needs a rule for each set of members that may have been written.
_MOST_TRACKED = 7
# Strings, character classes, tokens and comments, which may spell "root" too; and names.
_GBNF_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|<[^>]*>|#[^\n]*|[a-zA-Z0-9-]+', re.S)
_PREFIX = "turnchain-"


def to_gbnf(root: Node) -> str:
    writer = _Gbnf(_PREFIX)
    return "\n".join([f"root ::= {writer.expression(root)}", *writer.definitions(), ""])


def gbnf_after(lead: Node, grammar: str) -> str:
    """A caller's own `grammar`, with its meaning unchanged, after `lead`."""
    if lead == "":
        return grammar
    writer, answer = _Gbnf(_PREFIX), f"{_PREFIX}answer"
    renamed = _GBNF_PIECE.sub(lambda piece: answer if piece[0] == "root" else piece[0], grammar)
    return "\n".join([f"root ::= {writer.expression(lead)} {answer}", *writer.definitions(), renamed])


class _Gbnf(Writer):
    def text(self, text: str) -> str:
        return f'"{"".join(map(escaped, text))}"'

    def chars(self, chars: Chars) -> str:
        return character_class(chars)

    def define(self, name: str, node: Named) -> list[str]:
        match node:
            case Rule() | Word():
                return [f"{name} ::= {self.expression(node.body)}"]
            case Until():
                return self._search(name, {node.end: ""}, may_stop=False)
            case Watch():
                return self._search(name, node.triggers, may_stop=True)
            case AnyOrder() if len(node.members) > _MOST_TRACKED:
                return [f"{name} ::= {self.expression(node.counted())}"]
        return self._any_order(name, node)

    def _any_order(self, name: str, node: AnyOrder) -> list[str]:
        """One rule for each set of members that have been written, with that set's bits in its name."""
        members, separator = list(map(self.expression, node.members)), self.expression(node.separator)
        required = 2 ** len(node.required) - 1

        def rule(rule_name: str, written: int, lead: str) -> str:
            steps = [f"{member} {name}-{written | 1 << n}" for n, member in enumerate(members) if not written >> n & 1]
            steps += [f"{self.expression(node.other)} {name}-{written}"] if node.other else []
            body = f"({lead} ({' | '.join(steps)}))" if steps else '""'
            return f"{rule_name} ::= {body}{'?' if steps and written & required == required else ''}"

        return [rule(name, 0, ""), *(rule(f"{name}-{bits}", bits, separator) for bits in range(2 ** len(members)))]

    def _search(self, name: str, triggers: dict[str, Node], *, may_stop: bool) -> list[str]:
        """One rule for each start of a trigger that the text so far may end in."""
        states = _search_states(list(triggers))
        rules = {seen: f"{name}-{number}" if seen else name for number, seen in enumerate(states)}
        rules |= {trigger: self.expression(Rule(following)) for trigger, following in triggers.items()}
        lines = []
        for seen, moves in states.items():
            options = [f"{self.text(character)} {rules[after]}" for character, after in moves.items()]
            options.append(f"{self.chars(Chars(''.join(moves), negated=True))} {name}")
            lines.append(f"{rules[seen]} ::= {' | '.join(options)}" + ' | ""' * may_stop)
        return lines


def _search_states(triggers: list[str]) -> dict[str, dict[str, str]]:
    """Aho and Corasick's automaton: for each start of a trigger, the start that each further character leads to."""
    longer: dict[str, dict[str, str]] = {}
    for trigger in triggers:
        for length, character in enumerate(trigger):
            longer.setdefault(trigger[:length], {})[character] = trigger[: length + 1]
    states: dict[str, dict[str, str]] = {}
    for seen in sorted(longer.keys() - set(triggers), key=lambda text: (len(text), text)):
        # Where the text departs from this start, its longest ending that is also a start takes over.
        fallback = next((states[seen[cut:]] for cut in range(1, len(seen) + 1) if seen[cut:] in states), {})
        states[seen] = fallback | longer[seen]
    return states
