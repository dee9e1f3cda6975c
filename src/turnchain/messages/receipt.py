"""The record of how one reply was made."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, fields
from types import GenericAlias
from typing import Any, Literal, get_args, get_origin

from turnchain.errors import SnapshotError
from turnchain.messages import canonical
from turnchain.messages.indices import Excerpt, Indices, Shortening

State = Literal["complete", "length", "cancelled"]
# Version 2 adds these fields. A receipt that needs neither is written as version 1.
_EDITS = {"shortened": Shortening, "recalled": Excerpt}


@dataclass(frozen=True, kw_only=True, eq=False)
class Receipt(Mapping[str, Any]):
    """Hashes, settings and counts, with no message text and no secrets. As a mapping it is its own JSON."""

    messages_sha256: str | None
    message_count: int | None
    dropped: Indices
    inputs: dict[str, Any]
    adjustments: list[str]
    prompt_sha256: str
    reply_sha256: str
    model: dict[str, str | None]
    sampling: dict[str, Any]
    seed: int
    tool_choice: str
    parallel_tool_calls: bool | None
    date: str
    state: State
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    timings: dict[str, float]
    replayable: bool
    shortened: tuple[Shortening, ...] = ()
    recalled: tuple[Excerpt, ...] = ()

    @property
    def _version(self) -> int:
        return 2 if self.shortened or self.recalled else 1

    def __getitem__(self, key: str) -> Any:
        if key == "receipt_version":
            return self._version
        if key in _EDITS:
            return [list(edit) for edit in vars(self)[key]]
        if key == "dropped":
            return [list(span) for span in self.dropped.ranges]
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(("receipt_version", *_FIELDS, *(_EDITS if self._version == 2 else ())))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @property
    def request_length(self) -> int:
        """How many messages the request had, its question included."""
        return (self.message_count or 0) + ("question" in self.inputs)

    def to_dict(self) -> dict[str, Any]:
        return deepcopy(dict(self))

    def to_json(self) -> str:
        return canonical.dumps(dict(self))

    @classmethod
    def of(cls, value: Mapping[str, Any] | str) -> Receipt:
        """Read a receipt from its JSON text or its dict."""
        if isinstance(value, Receipt):
            return value
        try:
            data = dict(canonical.parse(value) if isinstance(value, str) else value)
            if (version := data.pop("receipt_version", None)) not in (1, 2):
                raise ValueError(f"receipt_version {version!r} is unknown; this release reads versions 1 and 2")
            for name, edit in _EDITS.items() if version == 2 else ():
                data[name] = tuple(edit(*map(int, numbers)) for numbers in data.get(name, ()))
            for name, kind in _FIELDS.items():
                if name not in data or not isinstance(data[name], kind):
                    raise ValueError(f"its {name} is missing or has the wrong type")
            if data["state"] not in get_args(State):
                raise ValueError(f"its state {data['state']!r} is unknown")
            return cls(**{**data, "dropped": Indices((int(a), int(b)) for a, b in data["dropped"])})
        except (TypeError, ValueError) as error:
            raise SnapshotError(f"Not a turnchain receipt: {error}.") from error


def _without_parameters(kind: Any) -> Any:
    """What `isinstance` accepts: `dict` for `dict[str, Any]`."""
    return get_origin(kind) if isinstance(kind, GenericAlias) else kind


_JSON_TYPES = {"dropped": list, "state": str}
_FIELDS: dict[str, Any] = {
    field.name: _JSON_TYPES.get(field.name) or _without_parameters(field.type)
    for field in fields(Receipt)
    if field.name not in _EDITS
}
