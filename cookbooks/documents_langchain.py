# %% [markdown]
# # Chat with a folder of documents, in LangChain
#
# Everything runs on llama.cpp. MODEL names a chat model, and EMBEDDER an embedding model such as all-MiniLM-L6-v2.

# %%
import os
from pathlib import Path

from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore

from turnchain import History
from turnchain.langchain import ChatLlamaCpp, Generate, LlamaCppEmbeddings, Passages

paragraphs = [
    Document(paragraph, metadata={"source": str(path)})
    for path in sorted(Path(os.environ.get("DOCUMENTS", "cookbooks/documents")).glob("*.md"))
    for paragraph in path.read_text(encoding="utf-8").split("\n\n")
]
vectors = InMemoryVectorStore.from_documents(paragraphs, LlamaCppEmbeddings(os.environ["EMBEDDER"]))
llm = ChatLlamaCpp(model_path=os.environ["MODEL"], n_ctx=2048, max_tokens=64, temperature=0)
chat = Passages(llm, vectors.as_retriever(search_kwargs={"k": 2})) | Generate(llm)

# %%
history = History()
for question in ("Who looks after the lighthouse?", "And when was it built?"):
    reply = chat.invoke(history + question)
    history = reply.history
    print(reply.text, [(passage.number, passage.label) for passage in reply.passages])

assert "1871" in reply.text and reply.passages[0].label == "lighthouse.md"
