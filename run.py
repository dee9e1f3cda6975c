"""Sets up .venv on first use, and runs one task in it.

python run.py demo [--model FILE]    a tour on a small real model
python run.py test [PYTEST ARGS]     the tests
python run.py test-slow              the tests that take long, which CI runs too
python run.py lint                   ruff, mypy and the layering check
python run.py build-server           build llama-server for the tests and benchmarks (needs CMake)
python run.py fetch-models [NAMES]   fetch and convert trained models: granite, smolvlm and minilm; smollm3, smollm2
python run.py test-trained           the tests on trained models; those on smollm3 and smollm2 run once they are fetched
python run.py test-fleet             nginx in front of two llama-servers, and Ray
python run.py test-packaging         installs into new environments
python run.py bench [NAMES]          the benchmarks
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
TOOLS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
# Each task's extra, and its commands.
TASKS = {
    "demo": ("local", ["turnchain demo"]),
    "test": ("dev", ["pytest -n auto"]),
    "test-slow": ("dev", ["pytest -n auto -m slow"]),
    "lint": ("dev", ["ruff check", "ruff format --check", "mypy", "lint-imports"]),
    "build-server": ("dev", ["python -m tests.support.upstream"]),
    "fetch-models": ("dev", ["python -m tests.support.trained"]),
    "test-trained": ("dev", ["python -m tests.support.trained", "pytest -n auto -m trained"]),
    "test-fleet": ("fleet", ["pytest -m fleet"]),
    "test-packaging": ("dev", ["pytest -m packaging"]),
    "bench": ("bench", ["python -m tests.support.upstream", "python -m benchmarks"]),
}


def call(tool, *arguments, folder=ROOT):
    if code := subprocess.call([TOOLS / tool, *arguments], cwd=folder):
        sys.exit(code)


def install(extra):
    done = ENVIRONMENT / f"{extra}-{hashlib.sha256((ROOT / 'pyproject.toml').read_bytes()).hexdigest()[:12]}.installed"
    if not done.exists():
        print("Installing into .venv. The first time, llama.cpp compiles for several minutes.", flush=True)
        if not any(TOOLS.glob("pip*")):
            venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
        call("python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
        done.touch()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extra, (*earlier, last) = TASKS[sys.argv[1]]
    install(extra)
    for command in earlier:
        call(*command.split())
    call(*last.split(), *sys.argv[2:], folder=Path.cwd() if sys.argv[1] == "demo" else ROOT)
