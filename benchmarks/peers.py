"""Today's tools, set up as well as they can be."""

import warnings
from contextlib import contextmanager

import httpx

from benchmarks.material import ENDLESS, THREADS, gguf
from tests.support.servers import llama_server

# The fastest kernels on an x86 CPU, which are also turnchain's default there.
BEST_KERNELS = ("-fa", "off", "-ctk", "bf16")
TUNED = ("-np", 1, "--cache-reuse", 64, *BEST_KERNELS)


def community(n_ctx, **settings):
    with warnings.catch_warnings(action="ignore"):
        from langchain_community.chat_models import ChatLlamaCpp

    # Its defaults of 8 tokens a batch and a RoPE base of 10,000 would make it slower, and wrong for this model.
    fair = {"n_batch": 512, "rope_freq_base": 0, "repeat_penalty": 1, "temperature": 0, "verbose": False}
    fair |= {"n_threads": THREADS, "model_kwargs": {"n_threads_batch": THREADS}, "streaming": False}
    fair["n_gpu_layers"] = -1
    return ChatLlamaCpp(n_ctx=n_ctx, **{"model_path": gguf()} | fair | settings)


def exact_counter(path=None):
    """The rendered prompt's tokens, by llama-cpp-python's own formatter."""
    from llama_cpp import Llama
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter

    vocabulary = Llama(path or gguf(), vocab_only=True, verbose=False)
    formatter = Jinja2ChatFormatter(vocabulary.metadata["tokenizer.chat_template"], "<|im_end|>", "")
    return lambda messages: len(
        vocabulary.tokenize(formatter(messages=as_openai(messages)).prompt.encode(), False, True)
    )


def as_openai(messages):
    roles = {"human": "user", "ai": "assistant", "system": "system"}
    return [{"role": roles[message.type], "content": message.content} for message in messages]


def sliding_window(budget, path=None):
    from langchain_core.messages import trim_messages

    counter = exact_counter(path)
    return lambda messages: trim_messages(messages, max_tokens=budget, token_counter=counter, start_on="human")


def server(*arguments, path=None):
    return llama_server("-m", path or gguf(), "-t", THREADS, *arguments)


@contextmanager
def server_answers(*arguments, path=None):
    """A function from OpenAI messages to the server's whole answer, with nothing but HTTP in between."""
    with server(*arguments, path=path) as running, httpx.Client(timeout=600, trust_env=False) as client:

        def ask(messages, max_tokens, **options):
            body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **options}
            return client.post(f"{running.url}/v1/chat/completions", json=body).raise_for_status().json()

        ask([{"role": "user", "content": "Hi"}], 1)
        yield ask


def text_of(answer):
    return answer["choices"][0]["message"]["content"]


@contextmanager
def server_chat(*arguments, path=None):
    """The same, to the answer's text. Unless told otherwise, it bans the starter's ending tokens."""
    with server_answers(*arguments, path=path) as ask:
        yield lambda messages, max_tokens, **options: text_of(
            ask(messages, max_tokens, **{"logit_bias": ENDLESS} | options)
        )
