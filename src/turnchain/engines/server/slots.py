"""Keeps conversations that share an opening from overwriting one another on a llama-server.

The server gives a request the slot that matches it best. If half of that slot matches, it neither saves what was there
nor looks for the request's own saved state.
"""

import json
import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple

from turnchain.engines.protocol import Task
from turnchain.engines.server.client import Client
from turnchain.errors import ServerError, ServerTimeoutError, ServerUnavailableError
from turnchain.messages.history import History
from turnchain.prompt.request import Prompt

_log = logging.getLogger("turnchain")
# /slots shows this setting back to every client. It only steers a context shift, and a request that fits never has one.
_OWNER = "n_discard"
# Unlike any chat, so the server saves what the slot held, and looks among its saved states for the request after it.
_PLACEHOLDER = {"prompt": "~", "n_predict": 0}
# Room for what a template puts first by itself, such as a default system prompt.
_TEMPLATE_WEIGHT = 500
_TRIES = 3


class Slot(NamedTuple):
    id: int
    task: int
    """The number of its latest request, or -1."""
    owner: int
    tokens: int
    busy: bool


@dataclass(eq=False)
class Claim:
    """A request's hold on a slot, which the server may not show yet."""

    owner: int
    slot: Slot | None = None
    swapped: bool = False

    @property
    def fields(self) -> dict[str, int]:
        return {_OWNER: self.owner} | ({"id_slot": self.slot.id} if self.slot else {})


class Slots:
    """Used on the client's loop only. The server holds the table of owners, so all processes agree on it."""

    def __init__(self, client: Client, properties: dict[str, Any], *, steer: bool) -> None:
        self._client = client
        self._steers = steer and properties.get("total_slots") != 1
        self._is_shown = bool(properties.get("endpoint_slots"))
        self._claims: set[Claim] = set()
        self._last_seen: set[Slot] = set()
        self._keeps_idle = False
        """Whether an idle slot has been seen to outlast a request."""
        self._vain_swaps = 0

    @asynccontextmanager
    async def placement(self, task: Task, cached: Callable[[], int | None]) -> AsyncIterator[dict[str, int]]:
        """The request's fields that mark its slot and, where the server would choose badly, name it."""
        if task.named and not self._is_shown:
            self._give_up("it does not show its slots")
        if not (self._steers and task.named):
            yield {}
            return
        self._claims.add(claim := Claim(int(task.conversation, 16) % (2**31 - 1) + 1))
        try:
            await self._place(claim, task)
            yield claim.fields
        finally:
            self._claims.remove(claim)
        if claim.swapped:
            # With --cache-ram 0 nothing comes back but a first token, and a swap only loses the opening.
            self._vain_swaps = 0 if (cached() or 0) > 1 else self._vain_swaps + 1
            if self._vain_swaps == _TRIES:
                _log.warning("llama-server gives no saved conversation back, so slots are no longer swapped for them.")

    def _give_up(self, reason: str) -> None:
        if self._steers:
            _log.warning(
                "llama-server will choose slots by itself, since %s. Conversations that share an opening may lose "
                "their caches. steer_slots=False turns this attempt off.",
                reason,
            )
        self._steers = False

    async def _place(self, claim: Claim, task: Task) -> None:
        opening = _opening(task.prompt)
        if not _is_confusable(task.prompt, opening):
            return
        # A first turn has nothing to get back, and would use up the saved state of another conversation.
        may_be_saved = len(task.prompt.messages) > len(opening) + 1 and self._vain_swaps < _TRIES
        # Another process may pick the same slot. The next look shows who got it.
        for _ in range(_TRIES):
            slots = await self._look(task.conversation)
            slot = claim.slot = choose(slots, claim, self._claims - {claim}, keeps_idle=self._keeps_idle)
            if slot is None or slot.owner == claim.owner or (slot.tokens and not may_be_saved):
                return
            await self._ask("/completion", _PLACEHOLDER | claim.fields, task.conversation, dict)
            claim.swapped = slot.tokens > 0

    async def _ask(self, path: str, body: dict[str, Any] | None, conversation: str, kind: type) -> Any:
        try:
            return await self._client.fetch(path, body, conversation, kind)
        except ServerTimeoutError, ServerUnavailableError:
            raise
        except ServerError:
            # A proxy may let only the chat endpoints through.
            self._give_up(f"a request to {path} was refused")
            return kind()

    async def _look(self, conversation: str) -> set[Slot]:
        try:
            slots = set(map(_read, await self._ask("/slots", None, conversation, list))) if self._steers else set()
        except AttributeError, KeyError, OverflowError, TypeError, ValueError:
            self._give_up("its answer to /slots could not be read")
            return set()
        survived = any(slot.tokens and not slot.busy for slot in slots & self._last_seen)
        if survived and max(slot.task for slot in slots) > max(slot.task for slot in self._last_seen):
            self._keeps_idle = True
        self._last_seen = slots
        return slots


def choose(slots: Collection[Slot], claim: Claim, others: Collection[Claim], *, keeps_idle: bool) -> Slot | None:
    """The slot to name for `claim`, or None to leave it to the server. `others` are this process's other requests."""
    owner = claim.owner
    claimed, coming = {other.slot for other in others}, {other.owner for other in others} - {owner}
    idle = (slot for slot in slots if not slot.busy and slot not in claimed and slot.owner not in coming)
    free = sorted(idle, key=attrgetter("task", "id"))
    unused = [slot for slot in free if slot.task < 0]
    if any(slot.owner == owner for slot in slots):
        # The server finds a conversation's own slot, unless that holds only the placeholder.
        just_taken = claim.slot.id if claim.slot else None
        choices = [slot for slot in free if slot.id == just_taken and slot.owner == owner and slot.tokens]
    elif keeps_idle:
        ownerless, older_half = [slot for slot in free if not slot.owner], free[: (len(free) + 1) // 2]
        choices = unused or ownerless or older_half
    else:
        # It may be a server with --kv-unified. Those empty idle slots at any moment, and leave a named one empty.
        choices = unused
    # Not simply the oldest, or processes that look at the same moment would all meet there.
    return choices[owner % len(choices)] if choices else None


def _read(entry: dict[str, Any]) -> Slot:
    return Slot(
        id=int(entry["id"]),
        task=int(entry.get("id_task", -1)),
        owner=int(entry.get("params", {}).get(_OWNER, 0)),
        tokens=int(entry.get("n_prompt_tokens", 0)),
        busy=bool(entry["is_processing"]),
    )


def _opening(prompt: Prompt) -> History:
    """The messages that other conversations are likely to begin with too."""
    lead = takewhile(lambda message: message.pinned or message.role == "system", prompt.messages[:256])
    return prompt.messages[: sum(1 for _ in lead)]


def _is_confusable(prompt: Prompt, opening: History) -> bool:
    """The server ignores a match of less than a tenth, so it finds a longer conversation by itself."""
    return prompt.messages.tip.weight <= 10 * (opening.tip.weight + len(json.dumps(prompt.tools)) + _TEMPLATE_WEIGHT)
