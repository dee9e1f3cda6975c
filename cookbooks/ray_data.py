# %% [markdown]
# # A chain over a data set, with Ray Data
#
# Models and steps pickle as their settings. Each actor loads the weights once, and each of its batches decodes
# together. This needs ray[data], and the model file at the same path on every node (or an hf:// path).

# %%
import ray

from turnchain import starter_model
from turnchain.langchain import Assemble, ChatLlamaCpp, Generate, Trim, key

llm = ChatLlamaCpp(model_path=starter_model(), n_ctx=512, max_tokens=10, temperature=0, n_threads=1)
chain = Assemble(key("question")) | Trim(llm) | Generate(llm)


class Answer:
    def __init__(self, chain):
        self.chain = chain

    def __call__(self, batch):
        replies = self.chain.batch([{"question": str(question)} for question in batch["question"]])
        return {**batch, "answer": [r.text for r in replies], "receipt": [r.receipt.to_json() for r in replies]}


# %%
ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")  # Use ray.init("auto") on a real cluster.
countries = ["France", "Japan", "Italy", "Spain"] * 8
questions = ray.data.from_items([{"question": f"What is the capital of {country}?"} for country in countries])
pool = ray.data.ActorPoolStrategy(size=1)
rows = questions.map_batches(Answer, fn_constructor_args=[chain], batch_size=16, compute=pool).take_all()
print(rows[0]["question"], rows[0]["answer"])
assert sum("Paris" in row["answer"] for row in rows) == 8
