"""Requests and answers of the Berkeley Function Calling Leaderboard (Apache 2.0), from its makers' wheel."""

import json
import random
import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass

from tests.support import upstream

VERSION = "2026.3.23"
KINDS = ("simple_python", "multiple", "parallel", "live_simple", "live_multiple", "irrelevance")
_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


@dataclass
class Request:
    id: str
    kind: str
    messages: list
    tools: list
    answers: list
    """One {name: {parameter: its accepted values}} for each call. An accepted "" means that it may be left out."""

    def is_answered_by(self, calls):
        """`calls` are (name, arguments) pairs, in any order."""
        unmatched = list(calls)
        for answer in self.answers:
            ((name, accepted),) = answer.items()
            match = next((call for call in unmatched if call[0] == name and _fits(call[1], accepted)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return not unmatched


def sample(per_kind, seed=0):
    wheel = upstream.CACHE / f"bfcl_eval-{VERSION}-py3-none-any.whl"
    if not wheel.exists():
        download = ["download", "-q", "--no-deps", "-d", upstream.CACHE, f"bfcl-eval=={VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(wheel) as archive:
        return [request for kind in KINDS for request in _shuffled(archive, kind, seed)[:per_kind]]


def _shuffled(archive, kind, seed):
    def lines(folder):
        return [json.loads(line) for line in archive.read(f"bfcl_eval/data/{folder}BFCL_v4_{kind}.json").splitlines()]

    answers = {} if kind == "irrelevance" else {row["id"]: row["ground_truth"] for row in lines("possible_answer/")}
    requests = [
        Request(row["id"], kind, row["question"][0], list(map(_tool, row["function"])), answers.get(row["id"], []))
        for row in lines("")
    ]
    random.Random(seed).shuffle(requests)
    return requests


def _tool(function):
    return {"type": "function", "function": {**function, "parameters": _json_schema(function["parameters"])}}


def _json_schema(schema):
    schema = dict(schema)
    if schema.get("type") == "any":
        del schema["type"]
    elif "type" in schema:
        schema["type"] = _JSON_TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        schema["properties"] = {name: _json_schema(part) for name, part in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _json_schema(schema["items"])
    return schema


def _fits(arguments, accepted):
    if not isinstance(arguments, dict) or arguments.keys() - accepted.keys():
        return False
    accepted = {key: values if isinstance(values, list) else [values] for key, values in accepted.items()}
    return all(
        any(_same(arguments[key], value) for value in values) if key in arguments else "" in values
        for key, values in accepted.items()
    )


def _same(given, wanted):
    """As the leaderboard compares: text without regard to case, spaces and some punctuation."""
    if isinstance(wanted, dict):
        return _fits(given, wanted)
    if isinstance(wanted, list):
        return isinstance(given, list) and len(given) == len(wanted) and all(map(_same, given, wanted, strict=True))
    if isinstance(wanted, str):
        return isinstance(given, str) and _plain(given) == _plain(wanted)
    return given == wanted and isinstance(given, bool) == isinstance(wanted, bool)


def _plain(text):
    return re.sub(r"[ ,./_*^-]", "", text).lower().replace("'", '"')
