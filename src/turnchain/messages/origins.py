"""Remembers what a framework's message object was made from, without writing on the object.

Frameworks pass plain message lists between our parts, and they count, print or cache any field we might add.
"""

import weakref

_origins: dict[int, object] = {}


def remember(framework_message: object, origin: object) -> None:
    key = id(framework_message)
    if key not in _origins:
        weakref.finalize(framework_message, _origins.pop, key, None)
    _origins[key] = origin


def recall(framework_message: object) -> object:
    return _origins.get(id(framework_message))
