"""The public interface, as mypy and an editor see it."""

import ast
import inspect
import re
import subprocess
import sys
from dataclasses import fields

import pytest

import turnchain
import turnchain.langchain
import turnchain.llamaindex
from tests.product.test_examples import PAGES, RECIPES, examples
from turnchain.engines.settings import LocalSettings, ServerSettings
from turnchain.model.options import Defaults

OPENING = """
from typing import assert_type
from pydantic import BaseModel
from turnchain import Embedder, History, Model, Reply, TurnchainError, trim
from turnchain.langchain import ChatLlamaCpp, Generate, Trim, TrimMiddleware
from turnchain.llamaindex import HistoryMemory, LlamaCPP, LlamaCppEmbedding
class City(BaseModel): ...
model, llm = Model("m"), ChatLlamaCpp(base_url="u", api_key="k")
assert_type(model.generate("?", schema=City).parsed, City)
assert_type(model.batch(["?"], schema=City), list[Reply[City]])
assert_type(model.batch(["?"], return_exceptions=True), list[Reply | TurnchainError])
trim([("user", "?"), {"role": "user"}, llm.invoke("?"), History()], counter=llm)
""".strip().splitlines()
MISTAKES = [
    'Model(n_cxt="big")',
    'Model("m", n_ctx="big")',
    "Trim(42)",
    "trim(5, counter=3.2)",
    'trim("?", counter=3.2)',
    'ChatLlamaCpp(model_pth="x")',
    'LlamaCPP(model_pth="x")',
    'LlamaCppEmbedding("m", prefix="x")',
    'model.generate("?", temprature=0)',
    'model.count("?", temprature=0)',
    'Generate(llm, max_tokens="many")',
    "TrimMiddleware(recal=600)",
    "HistoryMemory.from_defaults(recal=600)",
    "History(3)",
]


@pytest.mark.slow
def test_mypy_rejects_each_mistake_and_accepts_every_example(tmp_path):
    (tmp_path / "mistakes.py").write_text("\n".join(OPENING + MISTAKES))
    for page in PAGES:
        code = "\n".join(examples(page))
        (tmp_path / f"page_{page.stem}.py").write_text(code, encoding="utf-8")
    done = subprocess.run([sys.executable, "-m", "mypy", "."], cwd=tmp_path, capture_output=True, text=True)
    rejected = set(re.findall(r"^(\w+)\.py:(\d+): error", done.stdout, re.M))
    assert rejected == {("mistakes", str(len(OPENING) + n + 1)) for n in range(len(MISTAKES))}, done.stdout


def test_the_typed_keywords_of_model_are_its_settings():
    settings = {item.name for kind in (LocalSettings, ServerSettings) for item in fields(kind)}
    typed = turnchain.Settings.__annotations__.keys() - Defaults.__annotations__.keys()
    assert typed == settings - {"model_path", "base_url"}


PUBLIC = {
    module.__name__: [*module.__all__, *lazy]
    for module, lazy in (
        (turnchain, ["Store", "starter_model"]),
        (turnchain.langchain, ["TrimMiddleware"]),
        (turnchain.llamaindex, []),
    )
}


def test_each_public_class_and_function_has_a_docstring_of_its_own():
    values = [getattr(sys.modules[module], name) for module, names in PUBLIC.items() for name in names]
    defined = [value for value in values if inspect.isclass(value) or inspect.isfunction(value)]
    assert [value for value in defined if not ast.get_docstring(ast.parse(inspect.getsource(value)).body[0])] == []


def test_each_public_signature_can_be_inspected():
    """Annotations are evaluated only then, so a name that was imported for type checkers alone would fail."""
    values = [getattr(sys.modules[module], name) for module, names in PUBLIC.items() for name in names]
    members = [member for value in values if inspect.isclass(value) for member in vars(value).values()]
    functions = [one for one in (getattr(one, "__func__", one) for one in values + members) if inspect.isfunction(one)]
    assert len(functions) > 100 and all(isinstance(inspect.signature(one), inspect.Signature) for one in functions)


def test_cookbooks_import_only_public_names():
    trees = (ast.parse(recipe.read_text(encoding="utf-8")) for recipe in RECIPES)
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    ours = {(node.module, alias.name) for node in imports if "turnchain" in node.module for alias in node.names}
    assert ours and [(module, name) for module, name in ours if name not in PUBLIC.get(module, ())] == []
