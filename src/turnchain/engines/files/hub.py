"""Models on the Hugging Face hub: hf://owner/repository, with an optional @revision and a :quantization or /file."""

import io
import re
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from turnchain.engines.files.choosing import ModelFiles, choose_model, choose_projector, gguf_files, shards
from turnchain.engines.progress import Reporting, Tracker
from turnchain.errors import ModelLoadError

SCHEME = "hf://"
_USUAL_QUANTIZATIONS = ("Q4_K_M", "Q8_0")
_NAME = re.compile(
    r"(?P<repository>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/(pr|convert)/[\w.-]+|[^/:]+))?"
    r"(:(?P<quantization>[\w.-]+)|/(?P<file>.*))?"
)


def find(name: str, reporting: Reporting) -> ModelFiles:
    parts = _NAME.fullmatch(name.removeprefix(SCHEME))
    if not parts:
        raise ModelLoadError(
            f"{name} is not a name on the hub. Write hf://owner/repository, hf://owner/repository:Q4_K_M or "
            "hf://owner/repository/file.gguf."
        )
    repository, model, projector = _Repository(parts["repository"], parts["revision"]), parts["file"], None
    try:
        if not model:
            files = repository.files()
            model = choose_model(files, name, parts["quantization"] or "", _USUAL_QUANTIZATIONS)
            projector = choose_projector(files, model)
        paths = [repository.fetch(str(shard), reporting) for shard in shards(PurePosixPath(model))]
        return ModelFiles(paths[0], paths[0].name, repository.fetch(projector, reporting) if projector else None)
    except ModelLoadError:
        raise
    except Exception as error:
        raise ModelLoadError(f"Cannot fetch {name}: {error}") from error


@dataclass(frozen=True)
class _Repository:
    name: str
    revision: str | None

    def files(self) -> list[str]:
        """The hub's list or, where the hub cannot be asked, the files that were downloaded before."""
        from huggingface_hub import list_repo_files, snapshot_download

        try:
            return list_repo_files(self.name, revision=self.revision)
        except Exception:
            with suppress(OSError):
                folder = snapshot_download(self.name, revision=self.revision, local_files_only=True)
                if downloaded := gguf_files(Path(folder)):
                    return downloaded
            raise

    def fetch(self, file: str, reporting: Reporting) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(self.name, file, revision=self.revision), str):
            return Path(cached)
        with ExitStack() as trackers:
            bar = _bar_for(reporting, PurePosixPath(file).name, trackers)
            return Path(hf_hub_download(self.name, file, revision=self.revision, tqdm_class=bar))


def _bar_for(reporting: Reporting, name: str, trackers: ExitStack) -> Any:
    """The hub's library tells its progress only to a class of tqdm bars. This one passes it on, and draws nothing."""
    from tqdm import tqdm

    class Forwarding(tqdm):  # type: ignore[type-arg]
        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, file=io.StringIO(), disable=True)
            self._tracker = trackers.enter_context(closing(Tracker(reporting, "download", name, total or 0)))

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            self._tracker.reach(int(self.n))

    return Forwarding
