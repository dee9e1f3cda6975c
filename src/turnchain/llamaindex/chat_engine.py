"""FittedChatEngine: retrieval chat under one exact budget, with one model call a turn."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from llama_index.core import Settings
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.chat_engine.types import AgentChatResponse, BaseChatEngine, StreamingAgentChatResponse
from llama_index.core.llms import LLM
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import NodeWithScore, QueryBundle, TextNode

from turnchain.errors import SettingError
from turnchain.llamaindex.fitted_turn import FittedTurn
from turnchain.llamaindex.links import issue
from turnchain.llamaindex.llm import LlamaCPP
from turnchain.llamaindex.memory import HistoryMemory
from turnchain.messages.history import History
from turnchain.messages.kinds import Messages
from turnchain.trimming import follow_ups
from turnchain.trimming.passages import TEMPLATE
from turnchain.trimming.rule import Remembering
from turnchain.trimming.window import FOLDED_SYSTEM, Passage, Window

_MOST_STREAMS = 256


class EngineSettings(Remembering, total=False):
    system_prompt: str | None
    node_postprocessors: Sequence[BaseNodePostprocessor]
    template: str
    query: Callable[[History], str] | None


@dataclass(kw_only=True)
class FittedChatEngine(BaseChatEngine):
    """Passages go into the current turn only, so the history's cache survives from one turn to the next."""

    retriever: BaseRetriever
    llm: LlamaCPP
    memory: HistoryMemory
    system_prompt: str | None = None
    node_postprocessors: Sequence[BaseNodePostprocessor] = ()
    template: str = TEMPLATE
    query: Callable[[History], str] | None = None
    """What to search for. By default the question, and with it the subject of a follow-up."""
    _streamed: list[FittedTurn] = field(default_factory=list, init=False, repr=False)

    @classmethod
    def from_defaults(
        cls,
        retriever: BaseRetriever,
        llm: LLM | None = None,
        memory: HistoryMemory | None = None,
        chat_history: Messages = None,
        **settings: Unpack[EngineSettings],
    ) -> FittedChatEngine:
        """By default with LlamaIndex's `Settings.llm` and a new memory, which is given `recall` and `summary`."""
        kwargs: dict[str, Any] = dict(settings)
        llm = llm or Settings.llm
        remembering = {name: kwargs.pop(name) for name in Remembering.__annotations__ if name in kwargs}
        if memory and remembering:
            raise SettingError(f"Give {min(remembering)} to the memory, since you are giving one.")
        memory = memory or HistoryMemory.from_defaults(llm=llm, **remembering)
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

    def _queries(self, question: str, chat_history: list[ChatMessage] | None) -> list[str]:
        if chat_history is not None:
            self.memory.set(chat_history)
        asked = self.memory.current().append("user", question)
        return [self.query(asked)] if self.query else follow_ups.queries(asked)

    def _begin(self, question: str, chat_history: list[ChatMessage] | None) -> FittedTurn:
        queries = self._queries(question, chat_history)
        return self._turn(question, {query: self.retriever.retrieve(query) for query in queries})

    async def _abegin(self, question: str, chat_history: list[ChatMessage] | None) -> FittedTurn:
        queries = await asyncio.to_thread(self._queries, question, chat_history)
        found = {query: await self.retriever.aretrieve(query) for query in queries}
        return await asyncio.to_thread(self._turn, question, found)

    def _processed(self, query: str, nodes: list[NodeWithScore]) -> list[NodeWithScore]:
        for postprocessor in self.node_postprocessors:
            nodes = postprocessor.postprocess_nodes(nodes, query_bundle=QueryBundle(query))
        return nodes

    def _turn(self, question: str, found: dict[str, list[NodeWithScore]]) -> FittedTurn:
        processed = [self._processed(query, nodes) for query, nodes in found.items()]
        nodes = follow_ups.merged(processed, NodeWithScore.get_content)
        for earlier in self._streamed[:]:
            earlier.keep_if_left()
        self._streamed = [earlier for earlier in self._streamed[-_MOST_STREAMS:] if not earlier.turn.is_over]
        turn = self.memory.ledger.announce(question)
        history = turn.history.append("user", question)
        window = self.llm.core.fit_passages(
            Window(history, adjustments=(FOLDED_SYSTEM,) if self.system_prompt and history.system else ()),
            nodes,
            history_share=1 - self.memory.context_share,
            template=self.template,
            system_prompt=self.system_prompt,
            **self.memory.remembering(),
        )
        system = [ChatMessage(self.system_prompt, role="system")] if self.system_prompt else []
        used = [_node(passage) for passage in window.passages]
        report = {
            "context": window.context,
            "shortened": [passage.source.node_id for passage in window.passages if passage.shortened],
            "omitted": [node.node_id for node in nodes[len(used) :]],
        }
        return FittedTurn(self.memory, turn, question, system + issue(turn, window), used, report)

    def chat(self, message: str, chat_history: list[ChatMessage] | None = None) -> AgentChatResponse:
        turn = self._begin(message, chat_history)
        return turn.response(self.llm.chat(turn.messages))

    async def achat(self, message: str, chat_history: list[ChatMessage] | None = None) -> AgentChatResponse:
        turn = await self._abegin(message, chat_history)
        return await asyncio.to_thread(turn.response, await self.llm.achat(turn.messages))

    def stream_chat(self, message: str, chat_history: list[ChatMessage] | None = None) -> StreamingAgentChatResponse:
        turn = self._begin(message, chat_history)
        self._streamed.append(turn)
        return turn.streaming(self.llm.stream_chat(turn.messages))

    async def astream_chat(
        self, message: str, chat_history: list[ChatMessage] | None = None
    ) -> StreamingAgentChatResponse:
        turn = await self._abegin(message, chat_history)
        self._streamed.append(turn)
        return turn.astreaming(await self.llm.astream_chat(turn.messages))


def _node(passage: Passage) -> NodeWithScore:
    """The node as the model saw it."""
    found: NodeWithScore = passage.source
    if not passage.shortened:
        return found
    node = TextNode(id_=found.node_id, text=passage.text, metadata={**found.metadata, "shortened": True})
    return NodeWithScore(node=node, score=found.score)
