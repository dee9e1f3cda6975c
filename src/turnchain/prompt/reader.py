"""Splits a reply, as it arrives, into text, thinking and tool calls."""

from collections.abc import Iterable, Sequence
from typing import Any

from turnchain.errors import LimitError, MessageError
from turnchain.messages.message import ToolCall, call_id
from turnchain.prompt.families import THINK, Family, Thinking
from turnchain.prompt.request import Delta


class ReplyReader:
    """Holds back only what may still turn out to be markup or a stop string."""

    def __init__(
        self,
        *,
        thinking: Thinking = THINK,
        in_thought: bool = False,
        family: Family | None = None,
        tools: dict[str, Any] | None = None,
        stop: Sequence[str] = (),
        id_seed: str = "",
    ) -> None:
        self._thinking, self._tools, self._stop, self._id_seed = thinking, tools or {}, stop, id_seed
        self._family = family if tools else None
        self._openers = self._family.openers if self._family else ()
        leading = self._family.leading if self._family else ()
        self._leading = {text.replace("@name@", name) for text in leading for name in self._tools}
        self._watched = (*stop, *self._openers, *thinking.frames)
        self._state = self._in_thought if in_thought else self._at_start
        self._buffer, self._delta, self._calls = "", Delta(), 0
        self._skip_space, self._ending, self._may_close = in_thought, False, False
        self.stopped = False

    @property
    def call_text(self) -> str | None:
        """The tool call being written, from its opener on."""
        return self._buffer if self._state == self._in_call else None

    def feed(self, text: str) -> Delta:
        self._buffer += text
        self._may_close = "}" in text or ">" in text
        self._delta = Delta()
        while self._buffer and not self.stopped and self._state():
            pass
        return self._delta

    def finish(self, *, complete: bool) -> Delta:
        """Release what was held back. A cut-off call is dropped; a whole but malformed one stays as text."""
        self._ending = True
        if self._calls and not complete and self._state != self._in_thought:
            self._buffer = ""
        delta = self.feed("")
        if complete and self.call_text:
            delta.text += self._buffer
        self._buffer = ""
        return delta

    # Each state consumes what it can, and returns True if it handed over to another.

    def _at_start(self) -> bool:
        head = self._buffer.lstrip()
        if self._skip_space:
            self._buffer = head
        joints = (
            [joint.strip() for joint in (self._family.between or "", self._family.end)]
            if self._calls and self._family
            else []
        )
        markers = [self._thinking.opens, *self._leading, *filter(None, joints)]
        marker = next((marker for marker in markers if head.startswith(marker)), None)
        if marker is None:
            if not self._ending and any(marker.startswith(head) for marker in markers):
                return False
            self._state, self._skip_space = self._in_text, False
        elif marker == self._thinking.opens:
            self._state, self._buffer, self._skip_space = self._in_thought, head[len(marker) :], True
        elif marker in self._leading:
            self._state, self._may_close = self._in_call, True
        elif marker == joints[0] and self._family:
            self._state, self._buffer = self._in_call, self._family.start + head[len(marker) :]
        else:
            self._buffer = head[len(marker) :]
        return True

    def _in_thought(self) -> bool:
        if self._skip_space:
            self._buffer = self._buffer.lstrip()
            self._skip_space = not self._buffer
        thought, marker = self._take([self._thinking.closes], hold_space=True)
        self._delta.thinking += thought.rstrip()
        if marker:
            self._state, self._buffer, self._skip_space = self._at_start, self._buffer[len(marker) :], True
        return marker is not None

    def _in_text(self) -> bool:
        text, marker = self._take(self._watched, hold_space=bool(self._openers))
        if marker in self._stop:
            self.stopped = True
        elif marker in self._openers:
            self._state, self._may_close, text = self._in_call, True, text.rstrip()
        elif marker:
            self._state, self._buffer = self._at_start, self._buffer[len(marker) :]
        self._delta.text += text
        return marker is not None

    def _in_call(self) -> bool:
        found = self._family.read_call(self._buffer, self._tools) if self._family and self._may_close else None
        if found is None:
            return False
        name, arguments, end = found
        try:
            call = ToolCall(name, arguments, call_id(self._id_seed, self._calls, name))
        except (MessageError, LimitError):
            return False
        self._delta.tool_calls += (call,)
        self._calls += 1
        self._state, self._buffer, self._skip_space = self._at_start, self._buffer[end:], True
        return True

    def _take(self, markers: Iterable[str], *, hold_space: bool) -> tuple[str, str | None]:
        """Remove the text before the first marker or, with none in sight, all that cannot be the start of one."""
        buffer = self._buffer
        end, marker = min(((at, m) for m in markers if (at := buffer.find(m)) >= 0), default=(len(buffer), None))
        if marker is None and not self._ending:
            for possible in markers:
                at = buffer.find(possible[0], max(len(buffer) - len(possible) + 1, 0), end)
                while at >= 0 and not possible.startswith(buffer[at:]):
                    at = buffer.find(possible[0], at + 1, end)
                end = end if at < 0 else at
            if hold_space:
                end = len(buffer[:end].rstrip())
        self._buffer = buffer[end:]
        return buffer[:end], marker
