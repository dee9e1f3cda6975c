"""One stream of 1,000 tokens, against a loop that only decodes and takes the argmax."""

from collections import deque
from functools import partial

from benchmarks.harness import Result, timed
from benchmarks.material import ENDLESS, THREADS, gguf

TOKENS, ROUNDS, PROMPT = 1000, 7, "Tell me a story."


def runs(generate):
    generate(2)
    return Result([timed(generate, TOKENS)])


def bare():
    import llama_cpp
    import numpy as np

    llm = llama_cpp.Llama(
        gguf(), n_ctx=2048, n_threads=THREADS, n_threads_batch=THREADS, n_gpu_layers=-1, flash_attn=True, verbose=False
    )

    def generate(count):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llm.ctx), False)
        tokens = list(range(100, 135))
        for _ in range(count):
            array = (llama_cpp.llama_token * len(tokens))(*tokens)
            batch = llama_cpp.llama_batch_get_one(array, len(tokens))
            assert llama_cpp.llama_decode(llm.ctx, batch) == 0
            tokens = [np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),)).argmax()]

    return runs(generate)


def ours(interface):
    # This measures overhead, which guesses would hide: a long greedy reply mostly repeats itself.
    settings = {"n_threads": THREADS, "logit_bias": ENDLESS, "prepare": False, "speculate": False}
    if interface == "LangChain":
        from turnchain.langchain import ChatLlamaCpp

        stream = ChatLlamaCpp(model_path=gguf(), n_ctx=2048, temperature=0, model_kwargs=settings).stream
    else:
        from turnchain.llamaindex import LlamaCPP

        stream = LlamaCPP(model_path=gguf(), context_window=2048, temperature=0, model_kwargs=settings).stream_complete
    return runs(lambda count: deque(stream(PROMPT, max_tokens=count), 1))


def run(report):
    report.section("One stream of 1,000 tokens")
    interfaces = ("LangChain", "LlamaIndex")
    streams = {f"turnchain, {interface}": partial(ours, interface) for interface in interfaces}
    loop, *results = report.run_in_turns(ROUNDS, {"a bare decode loop": bare} | streams)
    for interface, mine in zip(interfaces, results, strict=True):
        report.ratio(f"Stream through {interface} against a bare loop", loop.median, mine.median, 0.95)
