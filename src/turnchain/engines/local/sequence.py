"""One request's place in the KV cache."""

from array import array
from dataclasses import dataclass, field

from turnchain.engines.local.chunks import Chunk, Picture, continued


@dataclass(eq=False)
class KVSequence:
    """A prompt, how much of it has been read, and what was generated since."""

    chunks: list[Chunk]
    reserve: int = 0
    """The tokens that its reply is expected to take. 0 for an opening that is only read, in a pause."""
    settled: int = 0
    """How many of the chunks the conversation's next prompt is likely to begin with."""
    conversation: str = ""
    must_be_exact: bool = False
    """Whether it needs a lone request's numbers even in company, as a replay does."""
    id: int = 0
    read: int = 0
    """How many of the chunks have been evaluated."""
    reply: list[int] = field(default_factory=list)
    """The tokens that have been evaluated after the prompt."""
    running: bool = True
    exact_prompt: bool = True
    exact_reply: bool = True
    checkpoints: set[int] = field(default_factory=set)
    """The values of `read` at which a model that cannot rewind saves its state."""

    def __post_init__(self) -> None:
        self.keys = [chunk.key for chunk in self.chunks]

    @property
    def reusable(self) -> list[bytes]:
        """The chunks that may come from a cache. A reply starts from the last one's logits, which no cache holds."""
        return self.keys[:-1] if self.reserve else self.keys

    @property
    def prompt_cells(self) -> int:
        return self.chunks[self.read - 1].cells if self.read else 0

    @property
    def cells(self) -> int:
        return self.prompt_cells + len(self.reply)

    @property
    def position(self) -> int:
        return (self.chunks[self.read - 1].position if self.read else 0) + len(self.reply)

    @property
    def unread(self) -> int:
        return self.chunks[-1].cells - self.prompt_cells

    @property
    def needs(self) -> int:
        return max(self.chunks[-1].cells + self.reserve, self.cells)

    def next_stop(self, most_tokens: int) -> int:
        """The value of `read` after one more evaluation: of one chunk, or of as many as have `most_tokens` of text."""
        stop, limit = self.read + 1, self.prompt_cells + most_tokens
        while stop < len(self.chunks) and self.chunks[stop].cells <= limit and stop not in self.checkpoints:
            if isinstance(self.chunks[stop - 1].content, Picture) or isinstance(self.chunks[stop].content, Picture):
                break
            stop += 1
        return stop

    def tokens(self, start: int, stop: int) -> array[int] | None:
        """The tokens of those chunks, unless an image is among them."""
        tokens = array("i")
        for chunk in self.chunks[start:stop]:
            if isinstance(chunk.content, Picture):
                return None
            tokens += chunk.content
        return tokens

    def keep_reply(self) -> None:
        """Count the reply as read prompt, a chunk a token, so that the next turn can start behind it."""
        added = continued(self.chunks[-1], (array("i", [token]) for token in self.reply))
        self.chunks, self.keys = self.chunks + added, self.keys + [chunk.key for chunk in added]
        self.read, self.reply = self.read + len(added), []
