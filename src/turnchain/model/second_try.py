"""Two repairs that ask the model again, because no grammar could make them without changing right replies too."""

import json
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from turnchain.engines.protocol import Listener, Outcome, Task
from turnchain.engines.sampling import Sampling
from turnchain.messages.message import ToolCall
from turnchain.prompt.request import Delta, Prompt

Cancel = Callable[[], None]
Submit = Callable[[Task, Listener], Cancel]

_WORD = re.compile(r"\w+")
# A word of JSON text, up to its first \u escape and from there on. Other escapes are matched to be passed over.
_ESCAPED_WORD = re.compile(r"\\[^u]|(\w*)(\\u[0-9a-fA-F]{4}(?:\w|\\u[0-9a-fA-F]{4})*)|\w+")
_NOT_ASCII_FIRST = r"root ::= [^\x00-\x7F] [^\x00]*"
_WORD_TOKENS = 8
# More new words than this are the model's own writing, and not a name that it failed to copy.
_MOST_MISSPELLED = 3


def with_repairs(submit: Submit, task: Task, is_answer: Callable[[str], bool]) -> Submit:
    """`submit`, with the repairs that `task` may need."""
    prompt = task.prompt
    if (prompt.tools or prompt.schema is not None) and task.sampling["logprobs"] is None and _words_of_turn(prompt):
        submit = partial(_Respelling.start, submit)
    if prompt.may_call and prompt.schema is not None:
        submit = partial(_CallOrAnswer.start, submit, is_answer=is_answer)
    return submit


class _SecondTry(ABC):
    """Runs a task, and holds back the part of its reply that may yet be replaced."""

    def __init__(self, submit: Submit, task: Task, listener: Listener) -> None:
        self._submit, self._task, self._listener = submit, task, listener
        self._held = Delta()
        self._cancelled, self._replayable = False, True
        self._cancels: list[Cancel] = []

    @classmethod
    def start(cls, submit: Submit, task: Task, listener: Listener, **options: Any) -> Cancel:
        run = cls(submit, task, listener, **options)
        run._cancels.append(submit(task, run._listen))
        return run._cancel

    @abstractmethod
    def _stands(self) -> bool:
        """Whether all that is held is sure to be kept."""

    @abstractmethod
    def _repaired(self, first: Outcome) -> tuple[Delta, Outcome]:
        """What takes the place of the held part, and of the outcome."""

    def _cancel(self) -> None:
        self._cancelled = True
        for cancel in self._cancels:
            cancel()

    def _listen(self, event: Delta | Outcome | BaseException) -> None:
        if isinstance(event, Delta):
            self._held += event
            if self._stands():
                self._listener(self._held)
                self._held = Delta()
        elif isinstance(event, BaseException) or self._stands():
            self._listener(event)
        else:
            # This is the engine's own thread, which must neither wait for the engine nor run a caller's validators.
            threading.Thread(target=self._settle, args=(event,), name="turnchain-second-try", daemon=True).start()

    def _settle(self, first: Outcome) -> None:
        try:
            held, outcome = (self._held, first) if first.state == "cancelled" else self._repaired(first)
        except Exception as error:
            return self._listener(error)
        if held:
            self._listener(held)
        # A receipt does not say in which run a reply was cancelled.
        self._listener(replace(outcome, replayable=first.replayable and self._replayable and not self._cancelled))

    def _ask(self, task: Task) -> tuple[Delta, Outcome]:
        events: SimpleQueue[Delta | Outcome | BaseException] = SimpleQueue()
        self._cancels.append(self._submit(task, events.put))
        if self._cancelled:
            self._cancel()
        reply = Delta()
        while isinstance(event := events.get(), Delta):
            reply += event
        if isinstance(event, BaseException):
            raise event
        self._replayable &= event.replayable
        return reply, event


class _CallOrAnswer(_SecondTry):
    """Tools and a schema together: the model decides freely whether to call, and only its final answer is held.

    One grammar for both would turn an answer in prose into whichever of the two came nearer, often yet another call.
    """

    def __init__(self, submit: Submit, task: Task, listener: Listener, is_answer: Callable[[str], bool]) -> None:
        super().__init__(submit, task, listener)
        self._is_answer, self._has_called = is_answer, False

    def _stands(self) -> bool:
        self._has_called |= bool(self._held.tool_calls or self._held.invalid_calls)
        return self._has_called

    def _repaired(self, first: Outcome) -> tuple[Delta, Outcome]:
        if first.state == "complete" and self._is_answer(self._held.text):
            return self._held, first
        return self._ask(replace(self._task, prompt=replace(self._task.prompt, tool_choice="answer")))


class _Respelling(_SecondTry):
    """Small models get the number in a \\u escape wrong: asked about Zürich, Granite writes Z\\u00f6rich.

    The model is asked for such a word again, with the letter itself. That is kept only if it is a word of the turn.
    """

    def _stands(self) -> bool:
        text = "" if self._task.prompt.schema is None else self._held.text
        return not (self._held.escaped_calls or "\\u" in text or text.endswith("\\"))

    def _repaired(self, first: Outcome) -> tuple[Delta, Outcome]:
        prompt, held = self._task.prompt, self._held
        wanted = _words_of_turn(prompt)
        known = wanted | _accented_words(json.dumps([prompt.tools, prompt.schema], ensure_ascii=False))
        escaped = (found for found in _ESCAPED_WORD.finditer(first.written) if found[2])
        strange = [found for found in escaped if _accented_words(_decoded(found[0])) - known]
        for found in strange if first.state == "complete" and len(strange) <= _MOST_MISSPELLED else ():
            ending = self._ending_after(first.written[: found.start(2)])
            if (found[1] + ending).casefold() in wanted:
                calls = (self._with_word(call, _decoded(found[0]), found[1] + ending) for call in held.tool_calls)
                held = replace(held, text=held.text.replace(found[2], ending, 1), tool_calls=tuple(calls))
        return held, first

    def _ending_after(self, start: str) -> str:
        prompt = replace(self._task.prompt, reply_start=start, grammar=_NOT_ASCII_FIRST)
        sampling = self._task.sampling | Sampling(temperature=0, max_tokens=_WORD_TOKENS)
        word = _WORD.match(self._ask(replace(self._task, prompt=prompt, sampling=sampling))[0].text)
        return word[0] if word else ""

    def _with_word(self, call: ToolCall, wrong: str, right: str) -> ToolCall:
        from turnchain.prompt.validation import problem

        respelled = ToolCall(call.name, call.arguments_json.replace(wrong, right), call.id)
        return call if problem(respelled.arguments, self._task.prompt.callable_tools[call.name]) else respelled


def _decoded(word: str) -> str:
    return str(json.loads(f'"{word}"'))


def _words_of_turn(prompt: Prompt) -> set[str]:
    """The words beyond ASCII in the current question and all that has come since."""
    tip = prompt.messages.tip
    return {word for message in tip.since(max(tip.last_user - 1, 0)) for word in _accented_words(message.content)}


def _accented_words(text: str) -> set[str]:
    return set() if text.isascii() else {word.casefold() for word in _WORD.findall(text) if not word.isascii()}
