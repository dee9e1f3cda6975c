"""Picks a model and its projector from the files of a repository or a folder, by the rules of llama.cpp's -hf."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from turnchain.errors import ModelLoadError

_PROJECTOR = "mmproj"
# Projectors, importance matrices and draft models lie beside a model, and are GGUF files too.
_NOT_MODELS = (_PROJECTOR, "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_BITS = re.compile(r"[-.][a-z_]*(\d+)\w*\.gguf$", re.IGNORECASE)
_MOST_LISTED = 30


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    name: str
    """What receipts call the model."""
    projector: Path | None = None


def in_folder(folder: Path, quantization: str = "") -> ModelFiles:
    files = gguf_files(folder)
    model = choose_model(files, str(folder), quantization)
    projector = choose_projector(files, model)
    return ModelFiles(folder / model, PurePosixPath(model).name, folder / projector if projector else None)


def gguf_files(folder: Path) -> list[str]:
    """Hidden files are left out: on a foreign disk, macOS writes a ._name.gguf beside each file."""
    found = (path.relative_to(folder) for path in folder.rglob("*.gguf") if path.is_file())
    return sorted(path.as_posix() for path in found if not any(part.startswith(".") for part in path.parts))


def choose_model(files: Sequence[str], place: str, quantization: str = "", usual: Sequence[str] = ()) -> str:
    """The one model of this quantization or, with none given, of the first `usual` one that there is."""
    models = [file for file in files if _is_model(file)]
    if not models:
        raise ModelLoadError(f"{place} holds no GGUF model. Look for a version whose name ends in -GGUF.")
    if quantization:
        matches = _of_quantization(models, quantization)
        if not matches:
            raise ModelLoadError(f"{place} holds no {quantization} model. It has: {listed(models)}")
    else:
        matches = next(filter(None, (_of_quantization(models, one) for one in usual)), models)
    if len(matches) > 1:
        raise ModelLoadError(
            f"{place} holds several models. Add a quantization, as in :Q4_K_M, or name the file: {listed(matches)}"
        )
    return matches[0]


def choose_projector(files: Sequence[str], model: str) -> str | None:
    """The projector that lies nearest to `model`, and of those the one whose precision is nearest."""
    folders = list(PurePosixPath(model).parents)
    beside = [
        path
        for path in map(PurePosixPath, files)
        if _PROJECTOR in path.name and path.suffix == ".gguf" and path.parent in folders
    ]

    def distance(path: PurePosixPath) -> tuple[int, int]:
        return folders.index(path.parent), abs(_bits(path.name) - _bits(model))

    return str(min(beside, key=distance)) if beside else None


def shards[AnyPath: (Path, PurePosixPath)](path: AnyPath) -> list[AnyPath]:
    """`path`, or all the files of a model that was split as name-00001-of-0000N.gguf."""
    found = _SHARD.search(path.name)
    if not found or int(found[1]) != 1:
        return [path]
    stem, count = path.name[: found.start()], found[2]
    return [path.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in range(1, int(count) + 1)]


def listed(choices: Iterable[str]) -> str:
    names = sorted(choices)
    return ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "") or "none"


def _is_model(file: str) -> bool:
    name, shard = PurePosixPath(file).name, _SHARD.search(file)
    is_later_shard = shard is not None and int(shard[1]) != 1
    return name.endswith(".gguf") and not is_later_shard and not any(word in name for word in _NOT_MODELS)


def _of_quantization(models: Sequence[str], quantization: str) -> list[str]:
    """It must be a whole part of the name, so that F16 does not find BF16."""
    pattern = re.compile(rf"(^|[-./]){re.escape(quantization)}[.-]", re.IGNORECASE)
    return [model for model in models if pattern.search(model)]


def _bits(file: str) -> int:
    found = _BITS.search(_SHARD.sub(".gguf", file))
    return int(found[1]) if found else 0
