"""The cookbooks, and every Python example in the README and the docs, on the real model."""

import os
import re
import runpy
from pathlib import Path

import jupytext
import pytest

ROOT = Path(__file__).parents[2]
RECIPES = sorted((ROOT / "cookbooks").glob("*.py"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_opens_as_a_notebook_and_is_listed(recipe):
    kinds = [cell.cell_type for cell in jupytext.read(recipe).cells]
    assert kinds[0] == "markdown" and kinds.count("code") >= 2
    assert f"({recipe.name})" in (recipe.parent / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("recipe", [path for path in RECIPES if path.stem != "ray_data"], ids=lambda path: path.stem)
def test_a_recipe_runs(recipe, request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if recipe.stem in ("fleet", "hosted_model"):
        url = request.getfixturevalue("server").url
        monkeypatch.setattr(
            os, "environ", {**os.environ, "BASE_URL": url, "OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "x"}
        )
    # Each recipe asserts its own result.
    runpy.run_path(str(recipe), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text(encoding="utf-8"))], ids=lambda p: p.stem
)
def test_a_pages_examples_run_in_order(page, request, gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.gguf").symlink_to(gguf)
    code = "\n".join(EXAMPLE.findall(page.read_text(encoding="utf-8")))
    if "http://127.0.0.1:8080" in code:
        code = code.replace("http://127.0.0.1:8080", request.getfixturevalue("server").url)
    exec(compile(code, page.name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_between_pages_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
