"""LlamaCppEmbeddings: turnchain's Embedder as LangChain Embeddings."""

from langchain_core.embeddings import Embeddings

from turnchain.model.embedder import Embedder


class LlamaCppEmbeddings(Embedder, Embeddings):
    """A llama.cpp embedding model for any vector store. It takes the arguments of `turnchain.Embedder`."""
