"""Saved KV states of idle conversations, found by prefix: in memory, and optionally on disk."""

import logging
import os
import struct
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from turnchain.engines.local.chunks import KEY_BYTES, common_length
from turnchain.engines.local.states import Bytes
from turnchain.errors import SettingError
from turnchain.messages.files import write_atomically

_log = logging.getLogger("turnchain")
# Checksum, the number of keys, and cells. The keys and llama.cpp's state follow.
_HEADER = struct.Struct("<16sII")
_MOST_ENTRIES = 1024


@dataclass(frozen=True, eq=False)
class Saved:
    keys: Sequence[bytes]
    cells: int
    state: Bytes
    trusted: bool = True
    """False if its engine is exact, and it may not hold the numbers that a cold, lone evaluation gives."""
    conversation: str = ""
    tokens: array[int] | None = None
    """With `conversation`, what it takes to shift the state at a cut."""


class Cache:
    """`rewinds` is False for models whose saved state serves only prompts that contain all of it."""

    def __init__(self, capacity: int, disk: Disk | None, *, rewinds: bool) -> None:
        self.capacity, self.disk, self._rewinds = capacity, disk, rewinds
        self._entries: list[Saved] = []

    def _usable(self, keys: Sequence[bytes], wanted: Sequence[bytes]) -> int:
        shared = common_length(keys, wanted)
        return shared if self._rewinds or shared == len(keys) else 0

    def find(self, wanted: Sequence[bytes], *, longer_than: int, trusted: bool) -> tuple[Saved, int] | None:
        """The entry that covers most of `wanted`, and how many chunks that is."""
        entries = (entry for entry in self._entries if entry.trusted or not trusted)
        best = max(entries, key=lambda entry: (self._usable(entry.keys, wanted), -entry.cells), default=None)
        length = self._usable(best.keys, wanted) if best else 0
        if self.disk and max(length, longer_than) < len(wanted):
            files = [(self._usable(keys, wanted), path) for path, keys in self.disk.index().items()]
            for usable, path in sorted(files, reverse=True):
                if usable > max(length, longer_than) and (saved := self.disk.read(path)):
                    return saved, usable
        if not best or length <= longer_than:
            return None
        self._entries.remove(best)
        self._entries.append(best)
        return best, length

    def of_conversation(self, name: str) -> list[Saved]:
        """Newest first."""
        return [entry for entry in reversed(self._entries) if entry.conversation == name]

    def longest_shared(self, wanted: Sequence[bytes]) -> int:
        return max((common_length(entry.keys, wanted) for entry in self._entries), default=0)

    def holds(self, keys: Sequence[bytes]) -> bool:
        return any(entry.trusted and self._usable(entry.keys, keys) == len(keys) for entry in self._entries)

    def add(self, saved: Saved) -> None:
        if len(saved.state) > self.capacity:
            self._write([saved])
            return
        replaced = [
            entry for entry in self._entries if self._replaces(saved, entry.keys) and saved.trusted >= entry.trusted
        ]
        self._entries = [*(entry for entry in self._entries if entry not in replaced), saved]
        while sum(len(entry.state) for entry in self._entries) > self.capacity or len(self._entries) > _MOST_ENTRIES:
            self._write([self._entries.pop(0)])

    def flush(self, most: int | None = None) -> bool:
        """Write entries that are not yet on disk, newest first. True if there were any."""
        waiting = [entry for entry in reversed(self._entries) if self.disk and entry.trusted and self.disk.lacks(entry)]
        self._write(waiting[:most])
        return bool(waiting)

    def _replaces(self, saved: Saved, keys: Sequence[bytes]) -> bool:
        return self._rewinds and common_length(saved.keys, keys) == len(keys)

    def _write(self, entries: Iterable[Saved]) -> None:
        for saved in entries:
            if self.disk and saved.trusted and self.disk.lacks(saved):
                self.disk.write(
                    saved, [path for path, keys in self.disk.index().items() if self._replaces(saved, keys)]
                )


class Disk:
    """One folder per model and settings, readable by the user alone. Any trouble with it is only a miss."""

    def __init__(self, root: str | os.PathLike[str], identity: str, capacity: int) -> None:
        self._folder, self._capacity = Path(root).expanduser() / identity, capacity
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.chmod(0o700)
        except OSError as error:
            raise SettingError(f"cache_dir cannot be used: {error}.") from error
        self._index: dict[Path, list[bytes]] = {}
        self._tried: set[bytes] = set()

    def index(self) -> dict[Path, list[bytes]]:
        """The keys of each file. Listed anew each time, since other processes share the folder."""
        self._index = {path: self._index.get(path) or self._keys(path) for path in self._folder.glob("*.kv")}
        return self._index

    def lacks(self, saved: Saved) -> bool:
        return saved.keys[-1] not in self._tried

    @staticmethod
    def _keys(path: Path) -> list[bytes]:
        with suppress(OSError, struct.error), path.open("rb") as file:
            _, count, _ = _HEADER.unpack(file.read(_HEADER.size))
            data = file.read(min(count, 2**20) * KEY_BYTES)
            return [data[start : start + KEY_BYTES] for start in range(0, len(data), KEY_BYTES)]
        return []

    def read(self, path: Path) -> Saved | None:
        with suppress(OSError, struct.error):
            data = np.fromfile(path, np.uint8)
            checksum, count, cells = _HEADER.unpack_from(data.data)
            if xxhash.xxh3_128_digest(data[len(checksum) :].data) == checksum:
                os.utime(path)
                return Saved(self._index[path], cells, data[_HEADER.size + count * KEY_BYTES :])
        with suppress(OSError):
            path.unlink()
        self._tried.clear()
        return None

    def write(self, saved: Saved, replaced: list[Path]) -> None:
        if len(self._tried) > 64 * _MOST_ENTRIES:
            self._tried.clear()
        self._tried.add(saved.keys[-1])
        head = _HEADER.pack(b"", len(saved.keys), saved.cells)[16:] + b"".join(saved.keys)
        checksum = xxhash.xxh3_128(head)
        checksum.update(saved.state.data)
        target = self._folder / f"{saved.keys[-1].hex()}.kv"
        try:
            write_atomically(target, checksum.digest(), head, saved.state.data, durable=False)
            room = self._capacity
            for path in sorted(self._folder.glob("*.kv"), key=lambda path: path.stat().st_mtime_ns, reverse=True):
                if (path in replaced and path != target) or (room := room - path.stat().st_size) < 0:
                    path.unlink()
        except OSError as error:
            _log.warning("The KV cache could not be written to disk: %s", error)
