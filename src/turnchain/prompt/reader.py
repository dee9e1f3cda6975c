"""Splits a reply, as it arrives, into text, thinking and tool calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from turnchain.prompt.calls import CallChecker
from turnchain.prompt.formats.format import ToolFormat
from turnchain.prompt.request import Delta
from turnchain.prompt.thinking import THINK, Thinking

_NO_CALLS = ToolFormat(forms=())


class ReplyReader:
    """Holds back only what may still turn out to be markup or a stop string. Without a `format`, calls are text."""

    def __init__(
        self,
        *,
        thinking: Thinking = THINK,
        in_thought: bool = False,
        is_json: bool = False,
        format: ToolFormat | None = None,
        calls: CallChecker | None = None,
        stop: Sequence[str] = (),
    ) -> None:
        self._thinking, self._stop = thinking, stop
        self._format = format = format or _NO_CALLS
        self.calls = calls or CallChecker({}, "")
        # A call with no opener of its own can still follow text, after the markup that separates calls.
        between = (format.between or "").lstrip()
        heads = (head.replace("@name@", name) for head in format.unannounced for name in self.calls.tools)
        self._separated = {between + head for head in heads if between}
        self._watched = (*stop, *format.openers, *self._separated, *thinking.frames)
        self._state = self._in_thought if in_thought else self._at_start
        self._buffer, self._delta = "", Delta()
        self._skip_space, self._ending, self._complete, self._may_close = in_thought or is_json, False, False, False
        self._fed: list[str] = []
        self._json = _JsonEnd() if is_json else None
        self._draft = ""
        """The end of a thought, from a call's opener on. If nothing follows it, it was the call."""
        self.stopped = False
        self.openings = 0
        """How many times the reply has opened a call, or a list of calls."""
        self.opened_with = ""
        """The latest of those, as far as it had come when it was noticed."""

    @property
    def written(self) -> str:
        return "".join(self._fed)

    def feed(self, text: str) -> Delta:
        self._buffer += text
        self._fed.append(text)
        self._may_close = self._ending or not self._format.last_characters.isdisjoint(text)
        self._delta = Delta()
        while self._buffer and not self.stopped and self._state():
            pass
        if self._draft and (self._delta.text or self.calls.count):
            self._delta.thinking, self._draft = self._delta.thinking + self._draft.rstrip(), ""
        return self._delta

    def finish(self, *, complete: bool) -> Delta:
        """Release what was held back. A cut-off call is dropped; a whole one that cannot be read is invalid."""
        self._ending, self._complete = True, complete
        if self.calls.count and not complete and self._state != self._in_thought:
            self._buffer = ""
        delta = self.feed("")
        draft, self._draft, self._buffer = self._draft, "", ""
        if complete and self._format.read_call(
            self._format.without_start(draft.lstrip()), self.calls.tools, is_all=True
        ):
            self._state = self._in_text
            return delta + self.feed(draft)
        return delta + Delta(thinking=draft.rstrip())

    # Each state consumes what it can, and returns True if it handed over to another.

    def _at_start(self) -> bool:
        head, thinking = self._buffer.lstrip(), self._thinking
        if self._skip_space:
            self._buffer = head
        markers = [thinking.opens, thinking.before_answer.lstrip()]
        if self.calls.count:
            markers += [*self._format.strays, (self._format.between or "").strip() * (not self._format.start)]
        if marker := next((marker for marker in markers if marker and head.startswith(marker)), None):
            self._buffer = head[len(marker) :]
            if marker == thinking.opens:
                self._state, self._skip_space = self._in_thought, True
            elif marker == markers[1]:
                self._state, self._skip_space = self._in_text, False
            return True
        call = self._format.unannounced_pattern.match(head, partial=True)
        if not self._ending and ((call and call.partial) or any(marker.startswith(head) for marker in markers)):
            return False
        if call and not call.partial:
            self._buffer = head
            self._open_call()
        else:
            self._state, self._skip_space = self._in_text, False
        return True

    def _in_thought(self) -> bool:
        if self._skip_space:
            self._buffer = self._buffer.lstrip()
            self._skip_space = not self._buffer
        closes = self._thinking.closes
        thought, marker = self._take([closes] if self._draft else [closes, *self._format.openers], hold_space=True)
        if self._draft:
            self._draft += thought
        else:
            self._delta.thinking += thought.rstrip()
        if marker == closes:
            self._state, self._skip_space = self._at_start, True
        elif marker:
            self._draft = thought[len(thought.rstrip()) :] + marker
        self._buffer = self._buffer[len(marker or "") :]
        return marker is not None

    def _in_text(self) -> bool:
        text, marker = self._take(self._watched, hold_space=bool(self._format.forms))
        if marker in self._stop:
            self.stopped = True
        elif marker in self._format.openers:
            text = text.rstrip()
            self._open_call()
        elif marker in self._separated:
            self._state, self._buffer = self._at_start, self._buffer.removeprefix((self._format.between or "").lstrip())
        elif marker:
            self._state, self._buffer = self._at_start, self._buffer[len(marker) :]
        if self._json and (end := self._json.end_in(text)) is not None:
            text, self.stopped = text[:end], True
        self._delta.text += text
        return marker is not None

    def _open_call(self) -> None:
        self._state, self._may_close = self._in_call, True
        self.openings, self.opened_with = self.openings + 1, self._buffer

    def _in_call(self) -> bool:
        if not self._may_close:
            return False
        text = self._format.without_start(self._buffer)
        if found := self._format.read_call(text, self.calls.tools, is_all=self._complete):
            name, arguments, end = found
            self._delta += self.calls.checked(name, arguments) + Delta(escaped_calls="\\u" in text[:end])
            self._state, self._buffer = self._after_call if self._format.start else self._at_start, text[end:]
        elif self._complete:
            # It reaches to the next opener, so a good call after it is still found.
            places = (at for opener in self._format.openers if (at := self._buffer.find(opener, 1)) > 0)
            end = min((at for at in places if self._format.name_in(self._buffer[:at])), default=len(self._buffer))
            unread, self._buffer = self._buffer[:end].rstrip(), self._buffer[end:]
            self._delta += self.calls.invalid(self._format.name_in(text), unread, "The call cannot be read.")
            self._state = self._at_start
        else:
            return False
        self._skip_space = True
        return True

    def _after_call(self) -> bool:
        """In a list of calls, which now either ends or goes on."""
        end = self._format.end_pattern.match(self._buffer, partial=True)
        between = self._format.between_pattern.match(self._buffer, partial=True)
        if end and (not end.partial or self._ending):
            self._state, self._buffer = self._at_start, self._buffer[end.end() :]
        elif end or (between and between.partial):
            return False
        elif between:
            self._state, self._buffer, self._may_close = self._in_call, self._buffer[between.end() :], True
        else:
            self._state = self._at_start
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


@dataclass
class _JsonEnd:
    """Follows a JSON value as it arrives. A bare number or word has no end but the reply's."""

    depth: int = 0
    in_string: bool = False
    escaped: bool = False

    def end_in(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self.in_string:
                self.in_string = self.escaped or character != '"'
                self.escaped = not self.escaped and character == "\\"
            else:
                self.in_string = character == '"'
                self.depth += (character in "{[") - (character in "}]")
            if character in '"}]' and not self.in_string and not self.depth:
                return index + 1
        return None
