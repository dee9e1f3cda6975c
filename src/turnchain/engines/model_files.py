"""Finds a model's files, on disk or on the Hugging Face hub."""

import os
from pathlib import Path

from turnchain.errors import ModelLoadError

HUB = "hf://"


def locate(path: str | os.PathLike[str]) -> Path:
    """The local file for `path`. One at hf://owner/repository/file is downloaded once, with a progress bar."""
    name = os.fspath(path)
    if name.startswith(HUB):
        return _download(name)
    found = Path(name).expanduser().absolute()
    if not found.is_file():
        raise ModelLoadError(
            f"There is no file at {name}. Give a GGUF file's path, or hf://owner/repository/file.gguf."
        )
    return found


def shards(path: Path) -> list[Path]:
    """`path`, or all the files of a model that was split as name-00001-of-0000N.gguf."""
    stem, found, rest = path.name.rpartition("-00001-of-")
    if not found or not rest[:5].isdecimal():
        return [path]
    return [path.with_name(f"{stem}-{number:05}-of-{rest}") for number in range(1, int(rest[:5]) + 1)]


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        owner, repository, file = name.removeprefix(HUB).split("/", 2)
        repository, _, revision = f"{owner}/{repository}".partition("@")
        paths = []
        for shard in (part.as_posix() for part in shards(Path(file))):
            cached = try_to_load_from_cache(repository, shard, revision=revision or None)
            paths.append(
                cached if isinstance(cached, str) else hf_hub_download(repository, shard, revision=revision or None)
            )
    except Exception as error:
        raise ModelLoadError(f"Cannot fetch {name} (the form is hf://owner/repository/file.gguf): {error}") from error
    return Path(paths[0])
