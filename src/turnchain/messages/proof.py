"""Checks a history against hashes, with no model."""

from typing import NamedTuple

from turnchain.errors import IntegrityError
from turnchain.messages import frames
from turnchain.messages.canonical import digest
from turnchain.messages.history import History


class Checked(NamedTuple):
    replies: int
    """Replies that match their receipts."""
    histories: int
    """Those among them whose receipt names this history's own opening, not one assembled around it."""


def check_hash(history: History, sha256: str) -> None:
    if history.sha256 != sha256.lower():
        raise IntegrityError(f"The conversation's hash is {history.sha256}, not {sha256}.")


def check_receipts(history: History) -> Checked:
    replies = histories = 0
    messages = list(history)
    for index, message in enumerate(messages):
        if not (receipt := message.receipt):
            continue
        if digest(message.to_dict()) != receipt.reply_sha256:
            raise IntegrityError(f"Message {index} is not the reply that its receipt names.")
        replies += 1
        if frames.is_framed(message):
            # It answered other messages than those before it, which only a replay can check.
            continue
        question = receipt.inputs.get("question")
        if question and index and digest(messages[index - 1].to_dict(with_images=False)) != question:
            raise IntegrityError(f"Message {index - 1} is not the question that the next message's receipt names.")
        if receipt.message_count == index - bool(question):
            if history[: receipt.message_count].sha256 != receipt.messages_sha256:
                raise IntegrityError(f"The messages before message {index} are not the ones that its receipt names.")
            histories += 1
    return Checked(replies, histories)
