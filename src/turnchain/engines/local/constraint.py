"""Holds sampling to a grammar, with llguidance."""

import json
from dataclasses import replace
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from turnchain.engines.local.vocabulary import Vocabulary
from turnchain.errors import OutputError, SettingError
from turnchain.prompt import grammar
from turnchain.prompt.encoder import Encoder
from turnchain.prompt.request import Prompt
from turnchain.prompt.template import ChatTemplate

# Under 64 tokens a step, attention takes the same path as for a single token.
_MOST_FORCED = 31


class Grammars:
    """Compiles grammars for one model. To a grammar, the family's markup tokens are plain text."""

    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate, encoder: Encoder) -> None:
        self._vocabulary, self._template, self._encoder = vocabulary, template, encoder
        self.markup = {text for text in encoder.special if text in template.reply_markup}
        self.silent = frozenset(token for text, token in vocabulary.control.items() if text not in self.markup)
        """Control tokens that mean nothing in a reply."""
        self._compiled = lru_cache(32)(self._compile)

    def tokenize(self, text: str) -> list[int]:
        return self._encoder.encode_reply(text, self.markup)

    def constraint(self, prompt: Prompt, rendered: str) -> "Constraint | None":
        template = self._template
        if prompt.tools and prompt.parallel_tool_calls is None:
            prompt = replace(prompt, parallel_tool_calls=template.abilities.tools)
        if prompt.must_call or prompt.schema is not None or prompt.grammar is not None:
            text = grammar.whole_reply(prompt, template.family, template.thinking, template.stage(rendered))
            return Constraint(self, self._compiled(text, prompt.grammar).deep_copy(), active=True)
        if prompt.tools:
            return Constraint(
                self, self._compiled(grammar.from_opener(prompt, template.family), None).deep_copy(), active=False
            )
        return None

    def _compile(self, text: str, gbnf: str | None) -> LLMatcher:
        parts = [{"lark_grammar": text}]
        try:
            parts += [{"name": "answer", "lark_grammar": any_to_lark(gbnf)}] if gbnf is not None else []
        except Exception as error:
            raise SettingError(f"The grammar is not valid GBNF: {error}") from error
        matcher = LLMatcher(self._tokenizer, json.dumps({"grammars": parts}), log_level=0)
        if matcher.is_error():
            raise SettingError(f"The schema or grammar cannot be enforced: {matcher.get_error().splitlines()[0]}")
        return matcher

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        vocabulary = self._vocabulary
        hidden = self.silent | vocabulary.endings
        # llguidance keeps tokens that start with 0xFF out of all text.
        pieces = [b"\xff" * (token in hidden) + vocabulary.piece(token) for token in range(vocabulary.size)]
        endings = sorted(vocabulary.endings)
        source = _Source(tokens=pieces, eos_token_id=endings[0], bos_token_id=None, tokenize=self.tokenize)
        return LLTokenizer(TokenizerWrapper(source), eos_token=endings)


class _Source(SimpleNamespace):
    def __call__(self, data: bytes) -> Any:
        return self.tokenize(data.decode())


class Constraint:
    """One reply's place in its grammar. An inactive one waits for the model to open a tool call."""

    def __init__(self, grammars: Grammars, matcher: LLMatcher, *, active: bool) -> None:
        self._grammars, self._matcher, self.active = grammars, matcher, active

    def begin(self, text: str) -> bool:
        """Take over from a call that starts with `text`. False if it has already left the grammar."""
        self.active = self._matcher.consume_tokens(self._grammars.tokenize(text))
        return self.active

    def forbidden(self, size: int) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(~bits, count=size, bitorder="little").view(np.bool_)

    def consume(self, token: int, room: int) -> list[int]:
        """Accept `token`, and give up to `room` more that the grammar leaves no choice about."""
        self._matcher.consume_token(token)
        forced = self._matcher.compute_ff_tokens()[: min(room, _MOST_FORCED)]
        self._matcher.consume_tokens(forced)
        self._check()
        return forced

    @property
    def finished(self) -> bool:
        return self.active and self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OutputError(f"The grammar could not be followed: {self._matcher.get_error().splitlines()[0]}")
