"""Holds sampling to a grammar: turnchain's own with llguidance, and a caller's GBNF with llama.cpp."""

import json
import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from turnchain.engines.local.candidates import Candidates
from turnchain.engines.local.native import free_with, last_error, llama
from turnchain.engines.local.vocabulary import Vocabulary
from turnchain.errors import OutputError, SettingError
from turnchain.prompt.encoder import Encoder
from turnchain.prompt.grammar.lark import to_lark
from turnchain.prompt.grammar.replies import ReplyGrammar
from turnchain.prompt.reader import ReplyReader

# Under 64 tokens a step, attention takes the same path as for a single token.
_MOST_FORCED = 31
# The default allows for a few dozen tools.
_LIMITS = LLParserLimits(max_items_in_row=100_000, step_max_items=5_000_000, max_grammar_size=5_000_000)
_CLOSERS = (re.compile(rb'"(?:[,}\]]|$)'), re.compile(rb"\s*[,}\])]"))


class Constraint:
    """One reply's place in its grammar. This base class allows anything."""

    finished = False
    """Whether the reply is whole, and nothing may follow."""

    def allows(self, token: int) -> bool:
        return True

    def forbidden(self, size: int, refused: int) -> NDArray[np.bool_]:
        """The tokens that may not take the place of the one that was `refused`."""
        return np.zeros(size, np.bool_)

    def consume(self, token: int, room: int) -> list[int]:
        """Accept `token`, and give up to `room` more that the grammar leaves no choice about."""
        return []

    def follow(self, reader: ReplyReader) -> None:
        """Called once the reader has seen those tokens."""


class Grammars:
    """Compiles grammars for one model. To a grammar, the tokens of a reply's markup are plain text."""

    def __init__(self, vocabulary: Vocabulary, reply_markup: str, encoder: Encoder) -> None:
        self._vocabulary, self._encoder = vocabulary, encoder
        self.markup = {text for text in encoder.special if text in reply_markup}
        self.silent = frozenset(token for text, token in vocabulary.control.items() if text not in self.markup)
        """Control tokens that mean nothing in a reply."""
        self._compiled = lru_cache(32)(self._compile)

    def tokenize(self, text: str) -> list[int]:
        return self._encoder.encode_reply(text, self.markup)

    def constraint(self, grammar: ReplyGrammar) -> Constraint:
        prompt = grammar.prompt
        if prompt.grammar is not None:
            return _Gbnf(self._vocabulary, grammar.callers_own())
        if prompt.must_call or prompt.must_match_schema:
            return _Held(self._compiled(to_lark(grammar.held())).deep_copy(), self)
        if prompt.may_call:
            lark = lru_cache(1)(lambda: to_lark(grammar.once_opened()))
            return _OnceOpened(lambda text: self._after(lark(), text), many_calls=grammar.many_calls)
        return Constraint()

    def _after(self, lark: str, text: str) -> _Held | None:
        """The place in a grammar after `text`, unless `text` has already left it."""
        matcher = self._compiled(lark).deep_copy()
        return _Held(matcher, self) if matcher.consume_tokens(self.tokenize(text)) else None

    def _compile(self, lark: str) -> LLMatcher:
        source = json.dumps({"grammars": [{"lark_grammar": lark}]})
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise SettingError(f"The schema cannot be enforced: {matcher.get_error().splitlines()[0]}")
        return matcher

    @property
    def endings(self) -> frozenset[int]:
        return self._vocabulary.endings

    @cached_property
    def closers(self) -> list[NDArray[np.bool_]]:
        """Which tokens end a text, and which end any other value."""
        return [np.array([bool(closer.match(piece)) for piece in self._pieces]) for closer in _CLOSERS]

    @cached_property
    def _pieces(self) -> list[bytes]:
        hidden = self.silent | self.endings
        # llguidance keeps tokens that start with 0xFF out of all text.
        return [b"\xff" * (token in hidden) + self._vocabulary.piece(token) for token in range(self._vocabulary.size)]

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        endings = sorted(self.endings)
        source = _Source(tokens=self._pieces, eos_token_id=endings[0], bos_token_id=None, tokenize=self.tokenize)
        return LLTokenizer(TokenizerWrapper(source), eos_token=endings)


class _Source(SimpleNamespace):
    def __call__(self, data: bytes) -> Any:
        return self.tokenize(data.decode())


class _Held(Constraint):
    def __init__(self, matcher: LLMatcher, grammars: Grammars) -> None:
        self._matcher, self._grammars = matcher, grammars

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def allows(self, token: int) -> bool:
        return self.may_end if token in self._grammars.endings else self._matcher.validate_tokens([token]) == 1

    def forbidden(self, size: int, refused: int) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        forbidden = np.unpackbits(~bits, count=size, bitorder="little").view(np.bool_)
        # A model that meant to end a value, only with the wrong bracket or comma, must not be made to prolong it.
        for alike in self._grammars.closers:
            if alike[refused] and (alike & ~forbidden).any():
                return forbidden | ~alike
        return forbidden

    def consume(self, token: int, room: int) -> list[int]:
        self._matcher.consume_token(token)
        forced = self._matcher.compute_ff_tokens()[: min(room, _MOST_FORCED)] if room else []
        self._matcher.consume_tokens(forced)
        self._check()
        self.finished = self._matcher.is_stopped()
        return forced

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OutputError(f"The grammar could not be followed: {self._matcher.get_error().splitlines()[0]}")


class _OnceOpened(Constraint):
    """Holds each call that the model opens by itself, and leaves it free before and after."""

    def __init__(self, hold: Callable[[str], _Held | None], *, many_calls: bool) -> None:
        self._hold, self._many_calls = hold, many_calls
        self._call: _Held | None = None
        self._openings = 0

    def allows(self, token: int) -> bool:
        return not self._call or self._call.allows(token)

    def forbidden(self, size: int, refused: int) -> NDArray[np.bool_]:
        return self._call.forbidden(size, refused) if self._call else super().forbidden(size, refused)

    def consume(self, token: int, room: int) -> list[int]:
        return self._call.consume(token, room) if self._call else []

    def follow(self, reader: ReplyReader) -> None:
        if reader.openings > self._openings:
            self._openings, self._call = reader.openings, self._hold(reader.opened_with)
        if self._call and self._call.may_end:
            self._call = None
        self.finished = not self._many_calls and not self._call and reader.calls.count > 0


class _Gbnf(Constraint):
    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self._vocabulary = vocabulary
        self._sampler = (
            llama.llama_sampler_init_grammar(vocabulary.handle, grammar.encode(), b"root") if grammar else None
        )
        if not self._sampler:
            raise SettingError(f"The grammar is not valid GBNF ({last_error()}).")
        free_with(self, llama.llama_sampler_free, self._sampler)

    def allows(self, token: int) -> bool:
        return not self._refused(Candidates(np.zeros(1, np.float32), first=token))[0]

    def forbidden(self, size: int, refused: int) -> NDArray[np.bool_]:
        forbidden = self._refused(Candidates(np.zeros(size, np.float32)))
        if forbidden.all():
            raise OutputError("The grammar could not be followed: it allows none of this model's tokens here.")
        return forbidden

    def _refused(self, candidates: Candidates) -> NDArray[np.bool_]:
        candidates.apply(self._sampler)
        return np.isinf(candidates.logits)

    def consume(self, token: int, room: int) -> list[int]:
        llama.llama_sampler_accept(self._sampler, token)
        return []
