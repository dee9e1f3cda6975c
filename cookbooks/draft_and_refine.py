# %% [markdown]
# # Draft from examples, then refine
#
# Pinned examples survive any trimming, and the second call sees the first one's question and answer.

# %%
from turnchain import History, pin, starter_model
from turnchain.langchain import Append, Assemble, ChatLlamaCpp, Generate, Trim, key

llm = ChatLlamaCpp(model_path=starter_model(), n_ctx=1024, max_tokens=40, temperature=0)
shots = History([("user", "Describe a lemon."), ("assistant", "A lemon is a sour yellow fruit.")])

draft = Assemble(("system", "Answer in one sentence."), pin(shots), key("question")) | Trim(llm) | Generate(llm)
refine = draft | Append("user", "Make it shorter.") | Trim(llm) | Generate(llm)

# %%
reply = refine.invoke({"question": "Describe a lighthouse."})
reply.history.show()
assert len(reply.history) == 7
