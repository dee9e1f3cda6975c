# %% [markdown]
# # One conversation in LangChain, LlamaIndex and ComfyUI
#
# The hash covers what was said and nothing else, so it is the same wherever the conversation goes.

# %%
from llama_index.core.chat_engine import SimpleChatEngine

from turnchain import History, starter_model
from turnchain.langchain import Assemble, ChatLlamaCpp, Generate
from turnchain.llamaindex import HistoryMemory, LlamaCPP

# The messages_json of a comfyui-llamacpp node.
snapshot = (
    '{"schema_version":1,"messages":[{"role":"user","content":"Name a color."},{"role":"assistant","content":"Blue."}]}'
)
history = History.from_json(snapshot)

# %% A turn in LangChain, then one in LlamaIndex. The two models share their weights.
history = (
    (
        Assemble(history, "And a fruit?")
        | Generate(ChatLlamaCpp(model_path=starter_model(), max_tokens=12, temperature=0))
    )
    .invoke({})
    .history
)
llm = LlamaCPP(model_path=starter_model(), max_new_tokens=12, temperature=0)
memory = HistoryMemory.from_defaults(chat_history=history, llm=llm)
SimpleChatEngine.from_defaults(llm=llm, memory=memory).chat("And a tree?")
assert memory.history[-1].receipt.messages_sha256 == history.sha256

# %% And back to ComfyUI.
print(memory.history.to_json(portable=True))
assert History.of(memory.history.to_langchain()) == History.of(memory.get_all()) == memory.history
