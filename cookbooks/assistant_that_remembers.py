# %% [markdown]
# # An assistant that remembers
#
# Turns that leave the window come back when a question needs them, and a running summary stands in for the rest. The
# store keeps the summary too, so a restart does not write it again. MODEL names a chat model, such as Granite 4.0 350M.

# %%
import os
import tempfile

from turnchain import Store
from turnchain.langchain import Assemble, ChatLlamaCpp, Generate, Load, Save, Trim, key

llm = ChatLlamaCpp(model_path=os.environ["MODEL"], n_ctx=768, max_tokens=64, temperature=0)
store = Store(f"{tempfile.mkdtemp()}/chats.db")
prompt = Load(store) | Assemble(("system", "You are a helpful assistant."), key("history"), key("question"))
chat = prompt | Trim(llm, recall=150, summary=100) | Generate(llm) | Save(store)
ana = {"configurable": {"thread_id": "ana"}}

# %%
chat.invoke({"question": "My dog is called Biscuit."}, ana)
for place in ("Japan", "Kenya", "Peru", "Norway", "India", "Italy", "Chile"):
    chat.invoke({"question": f"Describe the food of {place}."}, ana)

reply = chat.invoke({"question": "What is my dog called?"}, ana)
print(reply.text)
assert 1 in reply.receipt.dropped and "Biscuit" in reply.text

# %%
llm.core.trim(store.load("ana") + "And what do they eat in Kenya?", recall=150, summary=100).show()
