"""One turn of a FittedChatEngine: keeps its question and answer together, however the reader leaves its stream."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Generator
from dataclasses import dataclass, field
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ChatResponse, ChatResponseAsyncGen, ChatResponseGen
from llama_index.core.chat_engine.types import AgentChatResponse, StreamingAgentChatResponse
from llama_index.core.schema import NodeWithScore
from llama_index.core.tools import ToolOutput

from turnchain.llamaindex.links import NO_LINK, Link, Turn, link_of
from turnchain.llamaindex.memory import HistoryMemory
from turnchain.messages.message import Message
from turnchain.model.reply import Reply


@dataclass
class FittedTurn:
    memory: HistoryMemory
    turn: Turn
    question: str
    messages: list[ChatMessage]
    nodes: list[NodeWithScore]
    report: dict[str, Any]
    _was_left: bool = False
    _keeping: threading.Lock = field(default_factory=threading.Lock)

    def _keep(self, reply: Reply | None) -> None:
        with self._keeping:
            if reply and "receipt" not in self.report:
                self.report["receipt"], self.turn.replies = reply.receipt.to_dict(), [reply]
                pair = [Message("user", self.question), reply.message]
                self.memory.ledger.put(pair, [NO_LINK, Link(self.turn, reply=reply)], None)

    def leave(self) -> None:
        """Stop the model, from any thread."""
        self._was_left = True
        if self.turn.stream:
            self.turn.stream.cancel()

    def keep_if_left(self) -> None:
        if self._was_left and self.turn.stream and not self.turn.has_failed:
            self._keep(self.turn.stream.wait())

    def _sources(self) -> dict[str, Any]:
        output = ToolOutput(
            tool_name="retriever",
            content=self.report["context"],
            raw_input={"message": self.question},
            raw_output=self.nodes,
        )
        return {"sources": [output], "source_nodes": self.nodes}

    def response(self, answer: ChatResponse) -> AgentChatResponse:
        self._keep(link_of(answer.message).reply)
        return AgentChatResponse(response=answer.message.content or "", metadata=self.report, **self._sources())

    def streaming(self, parts: ChatResponseGen) -> StreamingAgentChatResponse:
        def read() -> ChatResponseGen:
            try:
                for part in parts:
                    self._keep(link_of(part.message).reply)
                    yield part
                    if self._was_left and not self.turn.is_over:
                        self.leave()
            finally:
                self.leave()
                self.keep_if_left()

        return _Streaming(self, chat_stream=read(), **self._sources())

    def astreaming(self, parts: ChatResponseAsyncGen) -> StreamingAgentChatResponse:
        async def read() -> ChatResponseAsyncGen:
            try:
                async for part in parts:
                    if reply := link_of(part.message).reply:
                        await asyncio.to_thread(self._keep, reply)
                    yield part
                    if self._was_left and not self.turn.is_over:
                        self.leave()
            finally:
                self.leave()
                if not self.turn.is_over:
                    await asyncio.to_thread(self.keep_if_left)

        return _Streaming(self, achat_stream=read(), **self._sources())


class _Streaming(StreamingAgentChatResponse):
    """The stock response leaves its stream open when its reader stops."""

    def __init__(self, turn: FittedTurn, **fields: Any) -> None:
        super().__init__(is_writing_to_memory=False, **fields)
        self.metadata, self.cancel = turn.report, turn.leave

    @property
    def response_gen(self) -> Generator[str]:
        try:
            yield from super().response_gen
        finally:
            if self.chat_stream:
                self.chat_stream.close()

    def async_response_gen(self) -> AsyncGenerator[str]:
        pieces = super().async_response_gen()

        async def read() -> AsyncGenerator[str]:
            try:
                async for piece in pieces:
                    yield piece
            finally:
                if self.achat_stream:
                    await self.achat_stream.aclose()

        # A loop closes a dropped generator only later, which may be after the next turn has begun.
        weakref.finalize(reader := read(), self.cancel).atexit = False
        return reader
