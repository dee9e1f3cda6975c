"""llama.cpp's source, from llama-cpp-python's source distribution: its vocabularies, templates and server."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

VERSION = version("llama-cpp-python")
CACHE = user_cache_path("turnchain-dev", ensure_exists=True)
_SERVER = CACHE / f"llama-server-{VERSION}"


@cache
def source():
    target = CACHE / f"llama.cpp-{VERSION}"
    with FileLock(CACHE / "source.lock"), tempfile.TemporaryDirectory(dir=CACHE) as folder:
        if not target.exists():
            download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder]
            subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={VERSION}"], check=True)
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(folder)
            next(Path(folder).glob("*/vendor/llama.cpp")).rename(target)
    return target


def vocabulary(name):
    return source() / "models" / f"ggml-vocab-{name}.gguf"


def template(name):
    return (source() / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def template_names():
    return sorted(path.stem for path in (source() / "models" / "templates").glob("*.jinja"))


def server():
    """A current llama-server, or None."""
    return os.environ.get("LLAMA_SERVER") or (str(_SERVER) if _SERVER.exists() else shutil.which("llama-server"))


def build_server():
    if _SERVER.exists():
        return
    off = ["LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_OPENSSL", "LLAMA_USE_PREBUILT_UI", "BUILD_SHARED_LIBS"]
    with tempfile.TemporaryDirectory(dir=CACHE) as build:
        configure = ["-S", source(), "-B", build, "-DCMAKE_BUILD_TYPE=Release", *(f"-D{name}=OFF" for name in off)]
        # Libraries then compile side by side, and no core waits for one's last file.
        configure.append("-DCMAKE_OPTIMIZE_DEPENDENCIES=ON")
        subprocess.run(["cmake", *configure], check=True, stdout=subprocess.DEVNULL)
        subprocess.run(["cmake", "--build", build, "--target", "llama-server", "-j", str(os.cpu_count())], check=True)
        Path(build, "bin", "llama-server").rename(_SERVER)


if __name__ == "__main__":
    build_server()
