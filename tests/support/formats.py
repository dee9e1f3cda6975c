"""The tool formats of the templates that llama.cpp ships, and ways to put a text to a reader or a grammar."""

import codecs
from functools import cache

from tests.support import upstream
from turnchain.messages.tools import read_tools
from turnchain.prompt.request import Delta, Prompt
from turnchain.prompt.template import ChatTemplate

NOT_FOR_CHAT = {
    "MiniMaxAI-MiniMax-Music3-tts",
    "Zyphra-ZONOS3-Mini-tts",
    "google-translategemma-4b-it",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
}
WITHOUT_TOOLS = {
    "HuggingFaceTB-SmolLM3-3B",  # Unsloth's edition, which has lost the tool prompt of the makers' own.
    "Qwen3-ASR",
    "google-gemma-2-2b-it",
    "llama-cpp-rwkv-world",
    "microsoft-Phi-3.5-mini-instruct",
}
NOT_NATIVE = {
    "MiniMax-M3",  # It nests tags for lists and objects.
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",  # It leaves a single call unclosed, and breaks on a second step.
}
CHAT = [name for name in upstream.template_names() if name not in NOT_FOR_CHAT]
NATIVE = [name for name in CHAT if name not in WITHOUT_TOOLS | NOT_NATIVE]


@cache
def shipped(name):
    return ChatTemplate(upstream.template(name), bos="<|im_start|>", eos="<|im_end|>")


def read(template, pieces, tools=(), rendered="", **options):
    """All that a reader makes of a reply which arrives in `pieces`."""
    reader = template.reader(Prompt(tools=read_tools(tools)), rendered, id_seed="", **options)
    return sum([*map(reader.feed, pieces), reader.finish(complete=True)], Delta())


def calls_of(delta):
    return [(call.name, call.arguments) for call in delta.tool_calls]


def splits(text):
    return [list(text), *([text[:at], text[at:]] for at in range(len(text)))]


def passes(engine, constraint, text, reader=None):
    """Whether a model could write `text` and then stop, without the grammar ever changing a token."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    for token in engine._grammars.tokenize(text):
        if constraint.finished:
            return not engine.vocabulary.piece(token).strip()
        if not constraint.allows(token):
            return False
        constraint.consume(token, 0)
        if reader:
            reader.feed(decoder.decode(engine.vocabulary.piece(token)))
            constraint.follow(reader)
    return constraint.finished or constraint.allows(engine.vocabulary.eos)
