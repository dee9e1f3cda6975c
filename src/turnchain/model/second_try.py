"""Two repairs that need a second run, because no grammar could make them without changing right replies too."""

import json
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from turnchain.engines.protocol import Listener, Outcome, Task
from turnchain.prompt.request import Delta

Cancel = Callable[[], None]
Submit = Callable[[Task, Listener], Cancel]

_WORD = re.compile(r"\w+")
# More new words than this are the model's own writing, and not a name that it failed to copy.
_MOST_MISSPELLED = 3


def with_repairs(submit: Submit, task: Task, is_answer: Callable[[str], bool]) -> Submit:
    """`submit`, with the repairs that `task` may need."""
    prompt = task.prompt
    if (prompt.tools or prompt.schema is not None) and task.sampling.logprobs is None and _words_of_turn(task):
        submit = partial(_Respelling.start, submit)
    if prompt.may_call and prompt.schema is not None:
        submit = partial(_CallOrAnswer.start, submit, is_answer=is_answer)
    return submit


class _SecondTry(ABC):
    """Runs a task, and holds back the part of its reply that a second run may yet replace."""

    def __init__(self, submit: Submit, task: Task, listener: Listener) -> None:
        self._submit, self._task, self._listener = submit, task, listener
        self._sent, self._held, self._second = Delta(), Delta(), Delta()
        self._cancelled = False
        self._cancels: list[Cancel] = []

    @classmethod
    def start(cls, submit: Submit, task: Task, listener: Listener, **options: Any) -> Cancel:
        run = cls(submit, task, listener, **options)
        run._cancels.append(submit(task, run._on_first))
        return run._cancel

    @abstractmethod
    def _stands(self) -> bool:
        """Whether all that is held is sure to be kept."""

    @abstractmethod
    def _second_task(self, first: Outcome) -> Task | None: ...

    @abstractmethod
    def _replacement(self, second: Outcome) -> Delta | None:
        """What takes the place of the held part, if the second run did better."""

    def _cancel(self) -> None:
        self._cancelled = True
        for cancel in self._cancels:
            cancel()

    def _on_first(self, event: Delta | Outcome | BaseException) -> None:
        if isinstance(event, Delta):
            self._held += event
            if self._stands():
                self._release()
        elif isinstance(event, BaseException):
            self._listener(event)
        elif self._held or not self._stands():
            # This is the engine's own thread, which must neither wait for the engine nor run a caller's validators.
            threading.Thread(target=self._settle, args=(event,), name="turnchain-second-try", daemon=True).start()
        else:
            self._end(event)

    def _settle(self, first: Outcome) -> None:
        try:
            if first.state == "cancelled" or not (task := self._second_task(first)):
                return self._end(first)
            self._cancels.append(self._submit(task, partial(self._on_second, first)))
            if self._cancelled:
                self._cancel()
        except Exception as error:
            self._listener(error)

    def _on_second(self, first: Outcome, event: Delta | Outcome | BaseException) -> None:
        if isinstance(event, Delta):
            self._second += event
        elif isinstance(event, BaseException):
            self._listener(event)
        else:
            replayable = first.replayable and event.replayable and event.state != "cancelled"
            if (better := self._replacement(event)) is not None:
                self._held, first = better, event
            self._end(replace(first, replayable=replayable))

    def _release(self) -> None:
        held, self._held = self._held, Delta()
        self._sent += held
        if held:
            self._listener(held)

    def _end(self, outcome: Outcome) -> None:
        self._release()
        self._listener(outcome)


class _CallOrAnswer(_SecondTry):
    """Tools and a schema together: the model decides freely whether to call, and only its final answer is held.

    One grammar for both would turn an answer in prose into whichever of the two came nearer, often yet another call.
    """

    def __init__(self, submit: Submit, task: Task, listener: Listener, is_answer: Callable[[str], bool]) -> None:
        super().__init__(submit, task, listener)
        self._is_answer = is_answer

    def _stands(self) -> bool:
        return any(delta.tool_calls or delta.invalid_calls for delta in (self._sent, self._held))

    def _second_task(self, first: Outcome) -> Task | None:
        if first.state == "complete" and self._is_answer(self._held.text):
            return None
        return replace(self._task, prompt=replace(self._task.prompt, tool_choice="answer"))

    def _replacement(self, second: Outcome) -> Delta:
        return self._second

    def _end(self, outcome: Outcome) -> None:
        # A replay stops a cancelled reply by its length, which here would set off the second run.
        super()._end(replace(outcome, replayable=outcome.replayable and outcome.state != "cancelled"))


class _Respelling(_SecondTry):
    """Small models get the number in a \\u escape wrong: asked about Zürich, Granite writes Z\\u00f6rich.

    Such a reply is tried again without escapes, and replaced only if the model then writes the turn's own words.
    """

    def _stands(self) -> bool:
        text = self._held.text if self._task.prompt.must_match_schema else ""
        return not (self._held.escaped_calls or "\\u" in text or text.endswith("\\"))

    def _second_task(self, first: Outcome) -> Task | None:
        strange = self._words(self._sent + self._held) - _words_of_turn(self._task)
        if first.state != "complete" or not 0 < len(strange) <= _MOST_MISSPELLED:
            return None
        return replace(self._task, prompt=replace(self._task.prompt, unicode_escapes=False))

    def _replacement(self, second: Outcome) -> Delta | None:
        sent, again, known = self._sent, self._second, _words_of_turn(self._task)
        calls_sent = len(sent.tool_calls)
        goes_on = again.text.startswith(sent.text) and again.tool_calls[:calls_sent] == sent.tool_calls
        is_whole = second.state == "complete" and len(again.tool_calls) == calls_sent + len(self._held.tool_calls)
        if not (goes_on and is_whole and self._words(sent + self._held) & known < self._words(again) <= known):
            return None
        return replace(self._held, text=again.text[len(sent.text) :], tool_calls=again.tool_calls[calls_sent:])

    def _words(self, reply: Delta) -> set[str]:
        texts = [call.arguments_json for call in reply.tool_calls]
        try:
            if self._task.prompt.must_match_schema:
                texts.append(json.dumps(json.loads(reply.text), ensure_ascii=False))
        except (ValueError, RecursionError):
            return set()
        # What follows a backslash, as in \n, is no letter of the next word.
        return _accented_words(re.sub(r"\\.", " ", " ".join(texts)))


def _words_of_turn(task: Task) -> set[str]:
    """The words beyond ASCII in the current question and all that has come since."""
    tip = task.prompt.messages.tip
    return {word for message in tip.since(max(tip.last_user - 1, 0)) for word in _accented_words(message.content)}


def _accented_words(text: str) -> set[str]:
    return set() if text.isascii() else {word.casefold() for word in _WORD.findall(text) if not word.isascii()}
