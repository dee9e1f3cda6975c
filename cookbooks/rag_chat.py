# %% [markdown]
# # RAG in a LlamaIndex chat engine
#
# FittedChatEngine shares one exact budget between history, passages and reply, and calls the model once a turn. Any
# retriever works; this one offers every node, and so needs no embedding model.

# %%
from llama_index.core import SummaryIndex
from llama_index.core.schema import TextNode

from turnchain.cli.starter import starter_model
from turnchain.llamaindex import FittedChatEngine, LlamaCPP

llm = LlamaCPP(model_path=starter_model(), context_window=1024, max_new_tokens=24, temperature=0)
facts = ["The ferry to Skerry leaves at noon.", "The lighthouse was built in 1871.", "The bakery closes on Mondays."]
index = SummaryIndex([TextNode(text=fact) for fact in facts])
engine = FittedChatEngine.from_defaults(retriever=index.as_retriever(), llm=llm)

# %%
response = engine.chat("When was the lighthouse built?")
print(response, [node.text for node in response.source_nodes])
assert "1871" in response.response

for piece in engine.stream_chat("When does the ferry leave?").response_gen:
    print(piece, end="")
