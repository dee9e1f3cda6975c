"""Runs a chat template in Jinja's sandbox, with limits on its time and on the size of what it builds."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from jinja2 import ChainableUndefined, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from turnchain.errors import LimitError, TemplateError, TemplateTimeoutError

MAX_PROMPT_CHARACTERS = 4 * 2**20
MAX_SECONDS = 3.0
_GROWING = {"center", "expandtabs", "indent", "join", "ljust", "replace", "rjust", "zfill"}
_DICT_ATTRIBUTES, _PLAIN_TYPES = frozenset(dir(dict)), (str, int, bool, list, dict)
_render = threading.local()


def check_length(length: int) -> None:
    if length > MAX_PROMPT_CHARACTERS:
        raise LimitError(f"A prompt may have at most {MAX_PROMPT_CHARACTERS:,} characters. Trim or split the input.")


def _checked(value: Any) -> Any:
    # A thread's own time takes a system call to read, and cannot run ahead of the clock.
    if time.monotonic() > _render.earliest_deadline and time.thread_time() > _render.deadline:
        raise TemplateTimeoutError(f"The chat template ran for more than {MAX_SECONDS:g} seconds.")
    if isinstance(value, (str, list, tuple)) and len(value) > MAX_PROMPT_CHARACTERS:
        check_length(len(value))
    return value


def _bounded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Refuses, before it is built, a text that padding, joining or replacing would make far too long."""

    def call(*args: Any, **kwargs: Any) -> Any:
        values = (getattr(function, "__self__", ""), *args, *kwargs.values())
        sizes = sorted(abs(v) if isinstance(v, int) else len(v) for v in values if isinstance(v, int | str | list))
        check_length(max(sizes, default=0))
        check_length(sizes[-1] * sizes[-2] // 64 if len(sizes) > 1 else 0)
        return function(*args, **kwargs)

    vars(call).update(getattr(function, "__dict__", {}))
    return call


def _join(parts: Iterable[str]) -> str:
    kept, length = [], 0
    for part in parts:
        kept.append(part)
        if (length := length + len(part)) > MAX_PROMPT_CHARACTERS:
            check_length(length)
    return "".join(kept)


class _Guards(NodeTransformer):
    """Checks the limits at each loop and assignment, since nothing can run long or grow without one, or a call."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = self._guard(node.iter)
        return self.generic_visit(node)

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        node.node = self._guard(node.node)
        return self.generic_visit(node)

    @staticmethod
    def _guard(node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, "_checked", [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """Training templates wrap the assistant's text in {% generation %}, which means nothing at inference."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Missing(ChainableUndefined):
    """As in llama.cpp, a field that a tool lacks, such as a parameter's description, adds nothing to a text."""

    def _added_to(self, other: Any) -> Any:
        return other if isinstance(other, str) else self._fail_with_undefined_error()

    __add__ = __radd__ = _added_to


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})
    concat = staticmethod(_join)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A message's field and a namespace's variable are most of all lookups, and need none of Jinja's checks."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if type(value) in _PLAIN_TYPES:
                return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi's templates keep a queue. Each list that a template can reach is a copy."""
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        a, b = (abs(side) if isinstance(side, int | float) else len(side) for side in (left, right))
        if operator == "**":
            check_length(int(max(a, b) * 4096))
        elif not (isinstance(left, int | float) and isinstance(right, int | float) and max(a, b) < 2**64):
            check_length(int(a * b))
        return super().call_binop(context, operator, left, right)

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        for value in args:
            _checked(value)
        if getattr(__obj, "__name__", None) in _GROWING:
            __obj = _bounded(__obj)
        return _checked(super().call(__context, __obj, *args, **kwargs))


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    # Filters such as `map` give generators, which llama.cpp's Jinja writes as lists.
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **layout)


def _raise(message: str) -> None:
    raise TemplateError(message)


# Folding constants would run a template's own expressions at compile time, outside the limits.
_ENVIRONMENT = _Environment(
    trim_blocks=True,
    lstrip_blocks=True,
    optimized=False,
    undefined=_Missing,
    extensions=[loopcontrols, _Generation],
)
_ENVIRONMENT.filters |= {name: _bounded(_ENVIRONMENT.filters[name]) for name in _GROWING & _ENVIRONMENT.filters.keys()}
# Jinja's own `safe` would have the text around its value escaped for HTML.
_ENVIRONMENT.filters |= {"tojson": _to_json, "safe": str, "_checked": _checked}
_ENVIRONMENT.globals["raise_exception"] = _raise


def compile_template(source: str) -> Callable[..., str]:
    """A function from the template's variables to its text."""
    try:
        tree = _Guards().visit(_ENVIRONMENT.parse(source))
        template = _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))
    except (TemplateSyntaxError, RecursionError, SyntaxError) as error:
        raise TemplateError(
            f"The chat template is not valid Jinja: {error}. Pass another as chat_template=."
        ) from error

    def render(**variables: Any) -> str:
        _render.earliest_deadline, _render.deadline = time.monotonic() + MAX_SECONDS, time.thread_time() + MAX_SECONDS
        try:
            return template.render(variables)
        except LimitError, TemplateTimeoutError:
            raise
        except Exception as error:
            raise TemplateError(f"The chat template failed: {error}") from error

    return render
