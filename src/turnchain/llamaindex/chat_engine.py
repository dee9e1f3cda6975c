"""FittedChatEngine: retrieval chat under one exact budget, with one model call a turn."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llama_index.core import Settings
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.llms.types import ChatMessage, ChatResponse
from llama_index.core.chat_engine.types import AgentChatResponse, BaseChatEngine, StreamingAgentChatResponse
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import NodeWithScore, QueryBundle, TextNode
from llama_index.core.tools import ToolOutput

from turnchain.errors import SettingError
from turnchain.llamaindex.llm import LlamaCPP
from turnchain.llamaindex.memory import HistoryMemory
from turnchain.model.plan import FOLDED_SYSTEM
from turnchain.trimming.passages import TEMPLATE
from turnchain.trimming.window import Passage


@dataclass(kw_only=True)
class FittedChatEngine(BaseChatEngine):
    """Passages go into the current turn only, so the history's cache survives from one turn to the next."""

    retriever: BaseRetriever
    llm: LlamaCPP
    memory: HistoryMemory
    system_prompt: str | None = None
    node_postprocessors: Sequence[BaseNodePostprocessor] = ()
    template: str = TEMPLATE

    @classmethod
    def from_defaults(
        cls, retriever: BaseRetriever, llm: Any = None, memory: Any = None, chat_history: Any = None, **kwargs: Any
    ) -> "FittedChatEngine":
        llm = llm or Settings.llm
        memory = memory or HistoryMemory.from_defaults(llm=llm)
        if not isinstance(llm, LlamaCPP) or not isinstance(memory, HistoryMemory):
            raise SettingError("FittedChatEngine needs turnchain's LlamaCPP and HistoryMemory.")
        if chat_history is not None:
            memory.set(chat_history)
        return cls(retriever=retriever, llm=llm, memory=memory, **kwargs)

    @property
    def chat_history(self) -> list[ChatMessage]:
        return self.memory.get_all()

    def reset(self) -> None:
        self.memory.reset()

    def _begin(self, question: str, nodes: list[NodeWithScore], chat_history: list[ChatMessage] | None) -> "_Turn":
        if chat_history is not None:
            self.memory.set(chat_history)
        for postprocessor in self.node_postprocessors:
            nodes = postprocessor.postprocess_nodes(nodes, query_bundle=QueryBundle(question))
        window = self.llm.core.fit_passages(
            self.memory.current().append("user", question),
            nodes,
            history_share=1 - self.memory.context_share,
            template=self.template,
            system_prompt=self.system_prompt,
            adjustments=[FOLDED_SYSTEM],
        )
        system = [ChatMessage(self.system_prompt, role="system")] if self.system_prompt else []
        used = [_node(passage) for passage in window.passages]
        report = {
            "context": window.context,
            "shortened": [passage.source.node_id for passage in window.passages if passage.shortened],
            "omitted": [node.node_id for node in nodes[len(used) :]],
        }
        return _Turn(self.memory, question, system + window.issue(window.history.to_llamaindex()), used, report)

    async def _abegin(self, question: str, chat_history: list[ChatMessage] | None) -> "_Turn":
        return await asyncio.to_thread(self._begin, question, await self.retriever.aretrieve(question), chat_history)

    def chat(self, message: str, chat_history: list[ChatMessage] | None = None) -> AgentChatResponse:
        turn = self._begin(message, self.retriever.retrieve(message), chat_history)
        return turn.response(turn.seen(self.llm.chat(turn.messages, conversation=self.memory.name)))

    async def achat(self, message: str, chat_history: list[ChatMessage] | None = None) -> AgentChatResponse:
        turn = await self._abegin(message, chat_history)
        return turn.response(await turn.aseen(await self.llm.achat(turn.messages, conversation=self.memory.name)))

    def stream_chat(self, message: str, chat_history: list[ChatMessage] | None = None) -> StreamingAgentChatResponse:
        turn = self._begin(message, self.retriever.retrieve(message), chat_history)
        parts = self.llm.stream_chat(turn.messages, conversation=self.memory.name)
        return turn.streaming(chat_stream=(turn.seen(part) for part in parts))

    async def astream_chat(
        self, message: str, chat_history: list[ChatMessage] | None = None
    ) -> StreamingAgentChatResponse:
        turn = await self._abegin(message, chat_history)
        parts = await self.llm.astream_chat(turn.messages, conversation=self.memory.name)
        return turn.streaming(achat_stream=(await turn.aseen(part) async for part in parts))


@dataclass
class _Turn:
    memory: HistoryMemory
    question: str
    messages: list[ChatMessage]
    nodes: list[NodeWithScore]
    report: dict[str, Any]

    def seen(self, response: ChatResponse) -> ChatResponse:
        """Remember the question and its answer together, once the answer has ended."""
        if "receipt" in response.additional_kwargs:
            self.report["receipt"] = response.additional_kwargs["receipt"]
            self.memory.put_messages([ChatMessage(self.question), response.message])
        return response

    async def aseen(self, response: ChatResponse) -> ChatResponse:
        return await asyncio.to_thread(self.seen, response) if "receipt" in response.additional_kwargs else response

    def _sources(self) -> dict[str, Any]:
        output = ToolOutput(
            tool_name="retriever",
            content=self.report["context"],
            raw_input={"message": self.question},
            raw_output=self.nodes,
        )
        return {"sources": [output], "source_nodes": self.nodes}

    def response(self, answer: ChatResponse) -> AgentChatResponse:
        return AgentChatResponse(response=answer.message.content or "", metadata=self.report, **self._sources())

    def streaming(self, **stream: Any) -> StreamingAgentChatResponse:
        response = StreamingAgentChatResponse(is_writing_to_memory=False, **stream, **self._sources())
        vars(response)["metadata"] = self.report
        return response


def _node(passage: Passage) -> NodeWithScore:
    """The node as the model saw it."""
    found: NodeWithScore = passage.source
    if not passage.shortened:
        return found
    node = TextNode(id_=found.node_id, text=passage.text, metadata={**found.metadata, "shortened": True})
    return NodeWithScore(node=node, score=found.score)
