"""A thousand passages of 20 to 200 tokens through all-MiniLM-L6-v2."""

import warnings

import httpx

from benchmarks.harness import Result, timed
from benchmarks.material import THREADS, passage
from tests.support import trained
from tests.support.servers import llama_server


def all_passages(embed):
    passages = [passage(20 + number * 37 % 181, number) for number in range(1000)]
    embed(passages[:4])
    return Result([timed(embed, passages)])


def langchain():
    from turnchain.langchain import LlamaCppEmbeddings

    return all_passages(LlamaCppEmbeddings(trained.path("minilm"), n_threads=THREADS).embed_documents)


def llamaindex():
    from turnchain.llamaindex import LlamaCppEmbedding

    return all_passages(LlamaCppEmbedding(trained.path("minilm"), n_threads=THREADS).get_text_embedding_batch)


def community():
    with warnings.catch_warnings(action="ignore"):
        from langchain_community.embeddings import LlamaCppEmbeddings

    embeddings = LlamaCppEmbeddings(model_path=str(trained.path("minilm")), n_threads=THREADS, verbose=False)
    return all_passages(embeddings.embed_documents)


def server():
    with llama_server("-m", trained.path("minilm"), "-t", THREADS, "--embeddings") as running:

        def embed(texts):
            url = f"{running.url}/v1/embeddings"
            httpx.post(url, json={"input": texts}, timeout=600, trust_env=False).raise_for_status().json()

        return all_passages(embed)


def run(report):
    report.section("Embedding 1,000 passages")
    contenders = {"turnchain, LangChain": langchain, "turnchain, LlamaIndex": llamaindex}
    contenders |= {"langchain-community": community, "llama-server": server}
    chain, index, *peers = report.run_in_turns(report.size(2, 1), contenders)
    for interface, mine in (("LangChain", chain), ("LlamaIndex", index)):
        report.ratio(f"Embedding, {interface}, against the faster peer", min(p.mean for p in peers), mine.mean, 1)
