"""Named conversations and their receipts, in SQLite or PostgreSQL."""

from turnchain.errors import needs_extra

with needs_extra("store"):
    from turnchain.store.store import Conversation, Store

__all__ = ["Conversation", "Store"]
