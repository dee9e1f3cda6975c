# %% [markdown]
# # Chat with a folder of documents, in LlamaIndex
#
# FittedChatEngine shares one exact budget between history, passages and reply, and calls the model once a turn. MODEL
# names a chat model, and EMBEDDER an embedding model such as all-MiniLM-L6-v2.

# %%
import os

from llama_index.core import SimpleDirectoryReader, VectorStoreIndex

from turnchain.llamaindex import FittedChatEngine, LlamaCPP, LlamaCppEmbedding

documents = SimpleDirectoryReader(os.environ.get("DOCUMENTS", "cookbooks/documents")).load_data()
index = VectorStoreIndex.from_documents(documents, embed_model=LlamaCppEmbedding(os.environ["EMBEDDER"]))
llm = LlamaCPP(model_path=os.environ["MODEL"], context_window=2048, max_new_tokens=64, temperature=0)
engine = FittedChatEngine.from_defaults(retriever=index.as_retriever(), llm=llm)

# %%
for piece in engine.stream_chat("Who looks after the lighthouse?").response_gen:
    print(piece, end="")

response = engine.chat("And when was it built?")
print(response, [node.metadata["file_name"] for node in response.source_nodes])
assert response.source_nodes[0].metadata["file_name"] == "lighthouse.md"
