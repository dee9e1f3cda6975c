"""turnchain's errors as LangChain's too, so that its retries, fallbacks and middleware recognise them."""

from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core import exceptions

from turnchain import errors


class ContextOverflowError(errors.ContextOverflowError, exceptions.ContextOverflowError):
    pass


class OutputError(errors.OutputError, exceptions.OutputParserException):
    pass


class ServerUnavailableError(errors.ServerUnavailableError, exceptions.ModelConnectionError):
    pass


class ServerTimeoutError(errors.ServerTimeoutError, exceptions.ModelTimeoutError):
    pass


class ServerAuthError(errors.ServerAuthError, exceptions.ModelAuthenticationError):
    pass


_BOTH = (ContextOverflowError, OutputError, ServerUnavailableError, ServerTimeoutError, ServerAuthError)


@contextmanager
def as_langchain_errors() -> Iterator[None]:
    try:
        yield
    except errors.TurnchainError as error:
        if not (kind := next((kind for kind in _BOTH if kind.__bases__[0] is type(error)), None)):
            raise
        both = kind(str(error))
        vars(both).update(vars(error))
        raise both.with_traceback(error.__traceback__) from error.__cause__
