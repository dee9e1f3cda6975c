"""One JSON object of five fields, about a different person on each run."""

import json
from typing import Literal

from pydantic import BaseModel

from benchmarks import peers
from benchmarks.harness import Result, repeat
from benchmarks.material import THREADS, gguf

ROUNDS = 5
NAMES = ["Ana Lima", "Ben Okafor", "Chen Wei", "Dara Singh", "Eva Novak", "Finn Berg", "Gita Rao", "Hugo Marin"]
CITIES = ["Lisbon", "Lagos", "Taipei", "Delhi", "Prague", "Oslo", "Pune", "Lyon"]


class Person(BaseModel):
    full_name: str
    age_in_years: int
    home_city: str
    favourite_colour: Literal["red", "green", "blue"]
    is_employed: bool


def runs(extract):
    facts = enumerate(zip(NAMES, CITIES, strict=True))
    prompts = (f"{name}, {30 + n}, works in {city} and likes green. Answer in JSON." for n, (name, city) in facts)
    return Result(repeat(lambda: Person.model_validate(extract(next(prompts))), len(NAMES) - 1))


def ours():
    from turnchain.langchain import ChatLlamaCpp

    llm = ChatLlamaCpp(model_path=gguf(), n_ctx=1024, n_threads=THREADS, temperature=0)
    return runs(llm.with_structured_output(Person).invoke)


def community():
    llm = peers.community(1024).bind(response_format={"type": "json_object", "schema": Person.model_json_schema()})
    return runs(lambda prompt: json.loads(llm.invoke(prompt).text))


def server():
    shape = {
        "response_format": {"type": "json_schema", "json_schema": {"schema": Person.model_json_schema()}},
        "logit_bias": {},
    }
    with peers.server_chat("-c", 1024, "-np", 1) as ask:
        return runs(lambda prompt: json.loads(ask([{"role": "user", "content": prompt}], 256, **shape)))


def run(report):
    report.section("A five-field JSON object")
    others = {"langchain-community": community, "llama-server": server}
    mine, *results = report.run_in_turns(ROUNDS, {"turnchain, LangChain": ours} | others)
    for name, theirs in zip(others, results, strict=True):
        report.ratio(f"JSON object against {name}", theirs.median, mine.median, 2)
