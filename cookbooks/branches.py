# %% [markdown]
# # Branches, assembled in order, with an error path
#
# Assemble runs its inputs at the same time and places them in argument order. A branch that gives None is left out.

# %%
from langchain_core.runnables import RunnableLambda

from turnchain import starter_model
from turnchain.langchain import Assemble, ChatLlamaCpp, Trim, key

llm = ChatLlamaCpp(model_path=starter_model(), n_ctx=512, max_tokens=24, temperature=0)


def order_status(inputs):
    return {"order": inputs["order"], "status": "shipped"} if "order" in inputs else None


def delivery_estimate(inputs):
    raise ConnectionError("the carrier's service is down")


estimate = RunnableLambda(delivery_estimate).with_fallbacks([RunnableLambda(lambda _: "No estimate is available.")])
prompt = Assemble(("system", "You answer questions about orders."), order_status, estimate, key("question"))
too_long = RunnableLambda(lambda _: "That question is too long. Please shorten it.")
chain = (prompt | Trim(llm) | llm | (lambda message: message.text)).with_fallbacks([too_long])

# %%
prompt.invoke({"order": 17, "question": "Where is my order?"}).history.show()
print(chain.invoke({"question": "Where is my order?"}))
assert "too long" in chain.invoke({"question": "Why? " * 900})
