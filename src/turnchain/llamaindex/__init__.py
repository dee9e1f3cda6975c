"""turnchain as LlamaIndex components."""

from turnchain.errors import needs_extra

with needs_extra("llamaindex"):
    from turnchain.llamaindex.chat_engine import FittedChatEngine
    from turnchain.llamaindex.embedding import LlamaCppEmbedding
    from turnchain.llamaindex.llm import LlamaCPP
    from turnchain.llamaindex.memory import HistoryMemory
    from turnchain.llamaindex.tools import result_reader

__all__ = ["FittedChatEngine", "HistoryMemory", "LlamaCPP", "LlamaCppEmbedding", "result_reader"]
