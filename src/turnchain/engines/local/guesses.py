"""Guesses how a reply goes on while it repeats earlier text, so that several tokens can be checked in one step."""

from array import array
from collections.abc import Iterable

# The tokens in a step, and how many of the reply's last ones must have stood together before. On a CPU a guess costs
# up to half a step, so it is made only when it is more likely right than wrong.
_MATCH_FOR_WIDTH = {2: 4, 4: 8, 8: 12}
WIDTHS = tuple(_MATCH_FOR_WIDTH)
_SIZE = array("i").itemsize


class Guesser:
    def __init__(self, prompt: Iterable["array[int]"]) -> None:
        self._seen = bytearray().join(prompt)
        self._prompt_size = len(self._seen)

    def add(self, tokens: list[int]) -> None:
        self._seen += array("i", tokens)

    def steps(self, room: int) -> list[list[int]]:
        """Ever wider steps of at most `room` tokens: the reply's last token, and what followed it the last time."""
        seen, found = self._seen, []
        for width, match in _MATCH_FOR_WIDTH.items():
            if width > room or match * _SIZE > len(seen) - self._prompt_size:
                break
            at = seen.rfind(seen[-match * _SIZE :], 0, len(seen) - (width - 1) * _SIZE)
            if at < 0 or at % _SIZE:
                break
            start = at + (match - 1) * _SIZE
            found.append(array("i", seen[start : start + width * _SIZE]).tolist())
        return found
