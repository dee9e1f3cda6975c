"""Installs into new environments outside the checkout."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.product.test_examples import tutorial
from tests.support import upstream

pytestmark = pytest.mark.packaging
ROOT = Path(__file__).parents[2]
CHECKS = {
    "": "from turnchain import trim; assert trim('Hi', counter=len).tokens == 1",
    "local": "import turnchain; assert turnchain.Model(gguf).generate('Hi', max_tokens=1, temperature=0).text",
    "langchain": "import turnchain.langchain as t; assert t.ChatLlamaCpp(base_url=url, max_tokens=1).invoke('Hi')",
    "llamaindex": "import turnchain.llamaindex as t; assert t.LlamaCPP(base_url=url, max_new_tokens=1).complete('a')",
    "store": "import turnchain; store = turnchain.Store(); store.save('a', 'Hi'); assert store.verify() == 1",
}


def output(*command, folder):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Ours, and llama-cpp-python's from pip's cache so that it is not compiled for each environment."""
    folder = tmp_path_factory.mktemp("wheels")
    output(
        sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, f"llama-cpp-python=={upstream.VERSION}", folder=folder
    )
    return folder


def install(folder, wheels, *requirements):
    output(find_uv_bin(), "venv", "--python", sys.executable, folder=folder)
    options = ["--system-certs", "--python", folder / ".venv", "--find-links", wheels]
    output(find_uv_bin(), "pip", "install", *options, *requirements, folder=folder)
    return folder / ".venv" / "bin"


def ours(wheels, extra):
    return f"{next(wheels.glob('turnchain-*.whl'))}" + f"[{extra}]" * bool(extra)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install(tmp_path, wheels, source):
    tools = install(
        tmp_path, wheels, ours(wheels, "local") if source == "wheel" else f"turnchain[local] @ git+{ROOT.as_uri()}"
    )
    assert "came out the same" in output(tools / "turnchain", "demo", folder=tmp_path)


@pytest.mark.parametrize(("extra", "example"), [("langchain", -2), ("llamaindex", -1)])
def test_rag_from_a_wheel_takes_twelve_lines(tmp_path, wheels, granite_path, minilm_path, extra, example):
    tools, code = (
        install(tmp_path, wheels, ours(wheels, f"local,{extra}")),
        tutorial(granite_path, minilm_path)[example],
    )
    (tmp_path / "cookbooks").symlink_to(ROOT / "cookbooks")
    assert len(code.splitlines()) <= 12 and "1871" in output(tools / "python", "-c", code, folder=tmp_path)


@pytest.mark.parametrize("extra", CHECKS)
def test_each_extra_works_alone(tmp_path, wheels, server, gguf, extra):
    tools = install(tmp_path, wheels, ours(wheels, extra))
    output(tools / "python", "-c", f"url, gguf = {(server.url, gguf)!r}; {CHECKS[extra]}", folder=tmp_path)
    assert ("llama-cpp-python" in output(find_uv_bin(), "pip", "list", "-p", tools.parent, folder=tmp_path)) == (
        extra == "local"
    )


@pytest.mark.timeout(3600)
def test_the_lowest_declared_versions_pass_the_tests(tmp_path, wheels):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = project["dependencies"] + [
        r for extra in CHECKS if extra for r in project["optional-dependencies"][extra]
    ]
    lowest = [re.sub(r">=([\d.]+).*", r"==\1", requirement) for requirement in declared]
    tools = install(tmp_path, wheels, ours(wheels, "dev"), "pip", *lowest)
    assert " passed" in output(tools / "pytest", "-q", folder=ROOT)
