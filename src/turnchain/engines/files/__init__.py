"""Finds a model's files by the name that a person has for it."""

import os
from pathlib import Path

from turnchain.engines.files import apps, hub
from turnchain.engines.files.choosing import ModelFiles, in_folder, shards
from turnchain.engines.progress import Reporting
from turnchain.errors import ModelLoadError

__all__ = ["ModelFiles", "check_exists", "find", "locate", "shards"]


def find(given: str | os.PathLike[str], reporting: Reporting = None) -> ModelFiles:
    """The files for a path, or for a name on the hub, in Ollama or in LM Studio. Only the hub's are downloaded."""
    name = os.fspath(given)
    if name.startswith(hub.SCHEME):
        return hub.find(name, reporting)
    if name.startswith(apps.OLLAMA):
        return apps.in_ollama(name.removeprefix(apps.OLLAMA))
    if name.startswith(apps.LM_STUDIO):
        return apps.in_lm_studio(name.removeprefix(apps.LM_STUDIO))
    path = Path(name).expanduser().absolute()
    if path.is_file():
        return ModelFiles(path, path.name)
    if name and path.is_dir():
        return in_folder(path)
    folder, _, quantization = str(path).rpartition(":")
    if folder and Path(folder).is_dir():
        return in_folder(Path(folder), quantization)
    raise ModelLoadError(
        f"There is no file at {name}. Give a GGUF file or its folder, hf://owner/repository, ollama://name or "
        "lmstudio://name."
    )


def locate(given: str | os.PathLike[str], reporting: Reporting = None) -> Path:
    return find(given, reporting).model


def check_exists(given: str | os.PathLike[str]) -> None:
    """Raise for a wrong name now, if that takes no download."""
    if not os.fspath(given).startswith(hub.SCHEME):
        find(given)
