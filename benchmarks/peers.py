"""Today's tools, set up as well as they can be."""

import warnings
from contextlib import contextmanager

import httpx

from benchmarks.material import ENDLESS, THREADS, gguf
from tests.support.servers import llama_server


def community(n_ctx, **settings):
    with warnings.catch_warnings(action="ignore"):
        from langchain_community.chat_models import ChatLlamaCpp

    # Its defaults of 8 tokens a batch and a RoPE base of 10,000 would make it slower, and wrong for this model.
    fair = {"n_batch": 512, "rope_freq_base": 0, "repeat_penalty": 1, "temperature": 0, "verbose": False}
    fair |= {"n_threads": THREADS, "model_kwargs": {"n_threads_batch": THREADS}, "streaming": False}
    fair["n_gpu_layers"] = -1
    return ChatLlamaCpp(model_path=gguf(), n_ctx=n_ctx, **fair | settings)


def exact_counter():
    """The rendered prompt's tokens, by llama-cpp-python's own formatter."""
    from llama_cpp import Llama
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter

    vocabulary = Llama(gguf(), vocab_only=True, verbose=False)
    formatter = Jinja2ChatFormatter(vocabulary.metadata["tokenizer.chat_template"], "<|im_end|>", "")
    return lambda messages: len(
        vocabulary.tokenize(formatter(messages=as_openai(messages)).prompt.encode(), False, True)
    )


def as_openai(messages):
    roles = {"human": "user", "ai": "assistant", "system": "system"}
    return [{"role": roles[message.type], "content": message.content} for message in messages]


def sliding_window(budget):
    from langchain_core.messages import trim_messages

    counter = exact_counter()
    return lambda messages: trim_messages(messages, max_tokens=budget, token_counter=counter, start_on="human")


def server(*arguments):
    return llama_server("-m", gguf(), "-t", THREADS, *arguments)


@contextmanager
def server_chat(*arguments):
    """A function from OpenAI messages to the answer's text, with nothing but HTTP in between."""
    with server(*arguments) as running, httpx.Client(base_url=running.url, timeout=600, trust_env=False) as client:

        def ask(messages, max_tokens, **options):
            body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "logit_bias": ENDLESS, **options}
            return (
                client.post("/v1/chat/completions", json=body)
                .raise_for_status()
                .json()["choices"][0]["message"]["content"]
            )

        ask([{"role": "user", "content": "Hi"}], 1)
        yield ask
