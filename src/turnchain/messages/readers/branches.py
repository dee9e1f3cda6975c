"""Chat apps export a tree, with a branch for each edit and each regenerated answer."""

from collections.abc import Mapping
from typing import Any

from turnchain.errors import SnapshotError


def live_branch(nodes: Mapping[str, Any], last: str | None, parent_key: str) -> list[Any]:
    """The nodes from the root to `last`. With no `last`, to the end of the branch that was written last."""
    if last is None:
        parents = {node.get(parent_key) for node in nodes.values()}
        last = next((id for id in reversed(list(nodes)) if id not in parents), None)
    if nodes and last not in nodes:
        raise SnapshotError(f"Its current message {last!r} is missing.")
    branch: list[Any] = []
    while last is not None and last in nodes:
        if len(branch) == len(nodes):
            raise SnapshotError("Its messages name each other as parents, in a circle.")
        branch.append(nodes[last])
        last = nodes[last].get(parent_key)
    return branch[::-1]
