"""The cookbooks, and every Python example in the README and the docs, on the real model."""

import os
import re
import runpy
from pathlib import Path

import jupytext
import pytest

from tests.support.samples import replay_in_a_new_process
from turnchain import Store

ROOT = Path(__file__).parents[2]
RECIPES = sorted((ROOT / "cookbooks").glob("*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_opens_as_a_notebook_and_is_listed(recipe):
    kinds = [cell.cell_type for cell in jupytext.read(recipe).cells]
    assert kinds[0] == "markdown" and kinds.count("code") >= 2
    assert f"({recipe.name})" in (recipe.parent / "README.md").read_text(encoding="utf-8")


def needs_a_trained_model(recipe):
    return 'os.environ["MODEL"]' in recipe.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(path, id=path.stem, marks=pytest.mark.trained if needs_a_trained_model(path) else pytest.mark.slow)
        for path in RECIPES
        if path.stem != "ray_data"
    ],
)
def test_a_recipe_runs_and_what_it_stores_replays(recipe, request, starter, tmp_path, monkeypatch, capsys):
    gguf = starter
    if needs_a_trained_model(recipe):
        monkeypatch.setenv("MODEL", gguf := request.getfixturevalue("granite_path"))
        monkeypatch.setenv("EMBEDDER", request.getfixturevalue("minilm_path"))
        monkeypatch.setenv("DOCUMENTS", str(ROOT / "cookbooks" / "documents"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    if recipe.stem in ("fleet", "hosted_model"):
        url = request.getfixturevalue("starter_server").url
        monkeypatch.setattr(
            os, "environ", {**os.environ, "BASE_URL": url, "OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "x"}
        )
    # Each recipe asserts its own result.
    runpy.run_path(str(recipe), run_name="__main__")
    assert capsys.readouterr().out
    stores = list(tmp_path.rglob("*.db"))
    assert bool(stores) == ("Store(" in recipe.read_text(encoding="utf-8"))
    # A server's replies are never replayable.
    for path in stores if recipe.stem != "fleet" else ():
        for name in (conversation.name for conversation in Store(path).list()):
            answers = [index for index, message in enumerate(Store(path).load(name)) if message.role == "assistant"]
            assert replay_in_a_new_process(path, gguf, "--conversation", name) == answers


def examples(page):
    return EXAMPLE.findall(page.read_text(encoding="utf-8"))


def tutorial(granite, minilm):
    """Its examples, with only the models' names replaced."""
    named = (re.sub(r"hf://ibm-granite/[\w.-]+", granite, code) for code in examples(TUTORIAL))
    return [re.sub(r"hf://second-state/[\w:.-]+", minilm, code) for code in named]


@pytest.mark.trained
def test_the_tutorial_gives_the_right_answers(granite_path, minilm_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cookbooks").symlink_to(ROOT / "cookbooks")
    names, printed = {"__name__": "tutorial"}, []
    for code in tutorial(granite_path, minilm_path):
        exec(compile(code, TUTORIAL.name, "exec"), names)
        printed.append(capsys.readouterr().out)
    chat, food, _, agent, in_langchain, in_llamaindex = printed
    assert chat.strip() and "Lisbon" in food and "17" in agent and "1871" in in_langchain and "1871" in in_llamaindex


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page != TUTORIAL], ids=lambda p: p.stem)
@pytest.mark.slow
def test_a_pages_examples_run_in_order(page, request, starter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.gguf").symlink_to(starter)
    code = "\n".join(examples(page))
    if "http://127.0.0.1:8080" in code:
        code = code.replace("http://127.0.0.1:8080", request.getfixturevalue("starter_server").url)
    exec(compile(code, page.name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_between_pages_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
