"""The markup that sets a model's thinking apart from its answer."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Thinking:
    opens: str
    closes: str
    before_answer: str = ""
    """What the model writes before an answer that is text."""
    frames: tuple[str, ...] = ()
    """Markup around the parts of a reply, which is neither text nor thinking."""
    sign: str = ""
    """Text by which to know a template of this kind, where `opens` would not do."""

    @property
    def markup(self) -> tuple[str, ...]:
        return self.opens, self.closes, *self.frames


Stage = Literal["may think", "in thought", "past thought", "in answer"]
"""How far the prompt itself has taken the reply."""

THINK = Thinking("<think>", "</think>")
THINKING = (
    Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        before_answer="<|channel|>final<|message|>",
        frames=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|><|start|>assistant",
        ),
    ),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<mm:think>", "</mm:think>"),
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
    Thinking("<think:opensource>", "</think:opensource>", sign="'<think{}>'"),
    Thinking("<ifm|think>", "</ifm|think>"),
    Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", frames=("[END FINAL RESPONSE]",)),
    Thinking(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        before_answer="<|open|>response<|sep|>",
        frames=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        sign="open_tag('think')",
    ),
    Thinking(
        "to=self<|message|>",
        "<|eom|><|start|>assistant",
        before_answer=" to=user<|message|>",
        frames=(" to=user<|message|>", "to=user<|message|>"),
    ),
    Thinking(
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        before_answer="<|content_text|>",
        frames=("<|content_text|>", "<|end_message|>", "<|message_model|>"),
    ),
    Thinking("<|think|>", "<|end|><|begin|>assistant", before_answer="<|content|>", frames=("<|content|>",)),
    Thinking(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        before_answer="<|START_TEXT|>",
        frames=("<|START_TEXT|>", "<|END_TEXT|>"),
        sign="<|START_TEXT|>",
    ),
    Thinking(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        before_answer="<|START_RESPONSE|>",
        frames=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    replace(THINK, before_answer="all\n", sign=">>>all"),
    THINK,
)


def thinking_of(source: str) -> Thinking:
    """The markup that a template's source names."""
    return next((kind for kind in THINKING if (kind.sign or kind.opens) in source), THINK)
