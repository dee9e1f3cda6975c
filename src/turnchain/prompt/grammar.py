"""Grammars that hold a reply to its schema or its tool calls."""

from turnchain.prompt.families import Family, Stage, Thinking
from turnchain.prompt.lark import Rules, literal
from turnchain.prompt.request import Prompt

_SPACE = r"/[ \n]{1,4}/"


def from_opener(prompt: Prompt, family: Family) -> str:
    """For calls that the model began of its own accord."""
    rules = Rules()
    return rules.grammar(_calls(rules, prompt, family, family.forms))


def whole_reply(prompt: Prompt, family: Family, thinking: Thinking, stage: Stage) -> str:
    """For a reply that must be a call, or match a schema or the grammar named `answer`, after any thinking."""
    rules, answers = Rules(), []
    if prompt.tools:
        answers.append(_calls(rules, prompt, family, family.forms[:1]))
    if not prompt.must_call:
        body = "@answer" if prompt.schema is None else rules.json(prompt.schema)
        answers.append(body if stage == "in answer" else f"{literal(thinking.before_answer)} {body}")
    start = f"({' | '.join(answers)})"
    if stage in ("in thought", "may think"):
        thought = f"{rules.until(thinking.closes)} {_SPACE}?"
        start = f"{thought} {start}" if stage == "in thought" else f"({literal(thinking.opens)} {thought})? {start}"
    return rules.grammar(start)


def _calls(rules: Rules, prompt: Prompt, family: Family, forms: tuple[str, ...]) -> str:
    # A tool checks its own arguments, and one odd keyword should not put it out of reach.
    choices, rules.lenient = [], True
    for name, schema in prompt.callable_tools.items():
        slots = {"args": rules.add(family.syntax.rule(rules, schema)), "id": "/[a-zA-Z0-9]{9}/"}
        for form in forms:
            parts = family.slots(form.replace("@name@", name))
            choices.append(" ".join(slots[p] if odd % 2 else literal(p) for odd, p in enumerate(parts) if p))
    call, rules.lenient = rules.add(" | ".join(choices)), False
    many = family.between is not None and prompt.parallel_tool_calls and not prompt.tool_choice.startswith("name:")
    more = f"({literal(family.between or '')} {call})*" if many else ""
    return f"{literal(family.start)} {call} {more} {literal(family.end)}"
