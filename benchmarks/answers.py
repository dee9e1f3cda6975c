"""Answer F1 on LoCoMo, with Granite in a 4,096-token window, under each way of remembering."""

import statistics
import time
from dataclasses import replace
from functools import partial

from benchmarks import locomo
from benchmarks.harness import Result
from benchmarks.material import THREADS
from benchmarks.recall import RECALL, WINDOW
from tests.support import trained
from turnchain import History, Model, Recall

REPLY = 32
ASK = "{} Answer in a few words."
# With flash attention, since these requests are nearly all reading.
SETTINGS = {"n_threads": THREADS, "temperature": 0, "prepare": False, "flash_attn": True}


def sample(folder):
    """Fifty questions, evenly spread, of each of the last two conversations."""
    return [
        replace(one, questions=one.questions[:: max(len(one.questions) // 50, 1)][:50])
        for one in locomo.conversations(folder)[-2:]
    ]


def scored(read, folder, remembering):
    """`remembering` turns a model and a history into a function from a question to the messages to answer."""
    model, scores, seconds, tokens = Model(trained.path("granite"), n_ctx=WINDOW, **SETTINGS), [], [], []
    for conversation in read(folder):
        prompt_for = remembering(model, conversation.history)
        for question in conversation.questions:
            start = time.perf_counter()
            reply = model.generate(prompt_for(ASK.format(question.text)), max_tokens=REPLY, overflow="trim")
            seconds.append(time.perf_counter() - start)
            scores.append(locomo.f1(reply.text, question.answer))
            tokens.append((reply.receipt.input_tokens, reply.receipt.cached_tokens))
    error = statistics.stdev(scores) / len(scores) ** 0.5
    prompt, cached = (statistics.fmean(column) for column in zip(*tokens, strict=True))
    notes = {"F1": f"{statistics.fmean(scores):.3f} ± {error:.3f}", "tokens": f"{prompt:.0f}, {cached:.0f} cached"}
    return Result(seconds, notes)


def trimming(model, history, recall=None):
    return lambda question: model.trim(history + question, REPLY, recall=recall)


def by_meaning_too(model, history):
    from turnchain import Embedder

    return trimming(model, history, Recall(RECALL, Embedder(trained.path("minilm"), n_threads=THREADS)))


def llamaindex_memory(model, history):
    """With its block in the question, which is the setting that keeps the model's cache."""
    from llama_index.core.llms import ChatMessage
    from llama_index.core.memory import Memory, VectorMemoryBlock
    from llama_index.core.vector_stores import SimpleVectorStore

    from turnchain.llamaindex import LlamaCppEmbedding

    nodes = {}

    class StoreWithText(SimpleVectorStore):
        """The block needs a store that gives its nodes back."""

        stores_text: bool = True

        def add(self, added, **options):
            nodes.update((node.node_id, node) for node in added)
            return super().add(added, **options)

        def query(self, query, **options):
            found = super().query(query, **options)
            found.nodes = [nodes[id] for id in found.ids]
            return found

    embedding = LlamaCppEmbedding(trained.path("minilm"), n_threads=THREADS)
    block = VectorMemoryBlock(vector_store=StoreWithText(), embed_model=embedding)
    limits = {"token_limit": WINDOW - REPLY, "token_flush_size": RECALL // 2, "tokenizer_fn": model.tokenize}
    memory = Memory.from_defaults(memory_blocks=[block], insert_method="user", **limits)
    for message in history.to_llamaindex():
        memory.put(message)

    def prompt_for(question):
        # Each question is asked of the same memory, and is searched for by itself.
        recalled = memory.get(input=question)
        messages = [*recalled, ChatMessage(question)]
        asked = max(number for number, message in enumerate(recalled) if message.role == "user")
        blocks = recalled[asked].blocks
        messages[asked] = ChatMessage(role="user", blocks=blocks[-1:])
        messages[-1] = ChatMessage(role="user", blocks=[*blocks[:-1], *messages[-1].blocks])
        return History(messages)

    block.retrieval_context_window = 1
    return prompt_for


def summarization_middleware(model, history):
    from langchain.agents.middleware import SummarizationMiddleware

    from turnchain.langchain import ChatLlamaCpp

    llm = ChatLlamaCpp(model_path=trained.path("granite"), n_ctx=2 * WINDOW, max_tokens=RECALL, model_kwargs=SETTINGS)
    limits = {"trigger": ("tokens", WINDOW - 4 * REPLY), "keep": ("tokens", WINDOW // 4)}
    middleware, messages = SummarizationMiddleware(llm, token_counter=model.count, **limits), []
    for message in history.to_langchain():
        messages.append(message)
        if update := middleware.before_model({"messages": messages}, None):
            # The update's first item removes all earlier messages.
            messages = update["messages"][1:]
    return lambda question: History(messages) + question


CONTENDERS = {
    "plain trimming": trimming,
    "`recall=600`": partial(trimming, recall=RECALL),
    "`Recall(600, embedder)`": by_meaning_too,
    "LlamaIndex `Memory` with a vector block": llamaindex_memory,
    "`SummarizationMiddleware`": summarization_middleware,
}


def run(report):
    if not report.options.locomo:
        return print("\nanswers needs --locomo FOLDER.")
    report.section("Answers on LoCoMo, per question")
    for label, remembering in CONTENDERS.items():
        report.run(label, scored, report.size(locomo.conversations, sample), report.options.locomo, remembering)
