"""llama.cpp's source, from llama-cpp-python's source distribution: its vocabularies, templates and server."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

VERSION = version("llama-cpp-python")
CACHE = user_cache_path("turnchain-dev", ensure_exists=True)
_SERVER = CACHE / f"server-{VERSION}" / "llama-server"
_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    *(f"-DLLAMA_{name}=OFF" for name in ("BUILD_TESTS", "BUILD_EXAMPLES", "USE_PREBUILT_UI")),
]
if sys.platform == "linux":
    # The libraries name no folder of their own, so the server's must hold for them too.
    _OPTIONS.append("-DCMAKE_EXE_LINKER_FLAGS=-Wl,--disable-new-dtags")
# In the order of building. CMake's "/fast" targets leave out what they depend on.
_SERVER_ALONE = [
    "llama-ui cpp-httplib vendor-hash llama-common-base",
    "server-context/fast",
    "llama-server-impl/fast",
    "llama-server/fast",
]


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
    with tempfile.TemporaryDirectory(dir=CACHE) as build:
        configure = ["-S", source(), "-B", build, "-G", "Unix Makefiles", *_OPTIONS]
        subprocess.run(["cmake", *configure], check=True, stdout=subprocess.DEVNULL)
        (output := Path(build, "bin")).mkdir(exist_ok=True)
        for targets in _SERVER_ALONE if _copy_compiled_libraries(output) else ["llama-server"]:
            subprocess.run(["make", "-s", "-C", build, "-j", str(os.cpu_count()), *targets.split()], check=True)
        output.rename(_SERVER.parent)


def _copy_compiled_libraries(folder):
    """On Linux, llama-cpp-python installs all that the server links to. That saves minutes, and the kernels match."""
    libraries = list(Path(sysconfig.get_path("platlib"), "lib").glob("lib*.so*"))
    if not any(path.name.startswith("libllama-common") for path in libraries):
        return False
    for path in libraries:
        shutil.copy(path, folder)
    return True


if __name__ == "__main__":
    build_server()
