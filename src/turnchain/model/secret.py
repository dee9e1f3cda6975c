"""A key in a Pydantic field of either framework's adapters."""

from typing import TYPE_CHECKING

from pydantic import SecretStr

if TYPE_CHECKING:
    # Callers give plain text, which Pydantic wraps.
    type Secret = SecretStr | str
else:
    Secret = SecretStr


def revealed(secret: Secret | None) -> str | None:
    return secret.get_secret_value() if isinstance(secret, SecretStr) else secret
