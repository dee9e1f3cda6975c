"""The options that decide how tokens are chosen."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypedDict, cast

from turnchain.engines.settings import Range
from turnchain.errors import SettingError

# llama.cpp reads the seed above this one as "choose at random".
MAX_SEED = 2**32 - 2


class Sampling(TypedDict, total=False):
    """None means the model's own recommendation, or else llama.cpp's default."""

    max_tokens: Annotated[int | None, Range(1, whole=True)]
    """The longest reply. By default it may run to the end of the window."""
    temperature: Annotated[float | None, Range(0)]
    """0 always takes the likeliest token."""
    top_k: Annotated[int | None, Range(-1, whole=True)]
    top_p: Annotated[float | None, Range(0, 1)]
    min_p: Annotated[float | None, Range(0, 1)]
    repeat_penalty: Annotated[float | None, Range(0.01)]
    repeat_last_n: Annotated[int | None, Range(0, 2**20, whole=True)]
    presence_penalty: Annotated[float | None, Range(-100, 100)]
    frequency_penalty: Annotated[float | None, Range(-100, 100)]
    seed: Annotated[int | None, Range(0, MAX_SEED, whole=True)]
    """By default a fresh one for each call, which the receipt records."""
    stop: Sequence[str] | None
    """Strings that end the reply."""
    logit_bias: Mapping[int, float] | None
    """Token ids, each with a number to add to its logit."""
    logprobs: Annotated[int | None, Range(0, 100, whole=True)]
    """How many of the likeliest tokens to report beside each one that is written. None reports nothing."""


LLAMA_CPP_SAMPLING = Sampling(
    temperature=0.8,
    top_k=40,
    top_p=0.95,
    min_p=0.05,
    repeat_penalty=1.0,
    repeat_last_n=64,
    presence_penalty=0.0,
    frequency_penalty=0.0,
)


def read_sampling(*sources: Mapping[str, Any]) -> Sampling:
    """Every sampling option, checked. Each has the last value other than None that `sources` give it."""
    sampling: dict[str, Any] = {}
    for name, kind in Sampling.__annotations__.items():
        value = sampling[name] = next((one[name] for one in reversed(sources) if one.get(name) is not None), None)
        for limits in getattr(kind, "__metadata__", ()) if value is not None else ():
            limits.check(name, value)
    return cast(Sampling, sampling | {"stop": _stop(sampling["stop"]), "logit_bias": _bias(sampling["logit_bias"])})


def _stop(given: Any) -> list[str]:
    stop = (
        [] if given is None else list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if not all(text and isinstance(text, str) for text in stop):
        raise SettingError(f"stop must be non-empty strings, not {given!r}.")
    return stop


def _bias(given: Any) -> dict[int, float]:
    try:
        # Clamped so that a ban written as -inf still fits a JSON receipt.
        bias = {int(token): max(min(float(by), 1e9), -1e9) for token, by in ({} if given is None else given).items()}
        if any(token < 0 or math.isnan(by) for token, by in bias.items()):
            raise ValueError
    except AttributeError, TypeError, ValueError:
        raise SettingError("logit_bias must map token ids to numbers.") from None
    return bias
