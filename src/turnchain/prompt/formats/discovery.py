"""Reads a tool format off a template, by rendering calls with known names and values and seeing what surrounds them.

Two calls in a row give `start`, a call, `between`, a call and `end`. What the two have in common is the call's form.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from turnchain.prompt.formats import declared, markup
from turnchain.prompt.formats.arguments import Arguments, JsonObject, Keywords, MarkedObject, Tags
from turnchain.prompt.formats.format import ToolFormat

Write = Callable[[dict[str, Any], int], str]
"""From arguments and a number of calls to the text of those calls, as a model would write it."""

NAME, ID = "probe_tool", "probeid"
_TEXTS = {"probe_a": "first value", "probe_b": "second value"}
_JSON = re.compile(r'\{(\s*)"probe_a"(\s*:\s*)"first value"(,\s*)"probe_b"\s*:\s*"second value"\s*\}')
_MARKED = re.compile(r"\{probe_a:(<\S+?>)first value\1,probe_b:\1second value\1\}")
_KEYWORDS = re.compile(r"""probe_a=(["'])first value\1,\s*probe_b=\1second value\1""")
_NUMBER = re.compile(r"(?<![\w.])\d+(?![\w.])")
_HARD = {"probe_a": "a <b> é", "probe_b": {"list": [1.5, True, "d"]}}


def discover(write: Write, *, parallel: bool, ordinary: str) -> ToolFormat | None:
    """The format, provided that it reads back a harder call than those it was found from."""
    text = write(_TEXTS, 1 + parallel)
    text = _NUMBER.sub("@index@", re.sub(rf"{ID}\d+", "@id@", text).replace(NAME, "@name@"))
    text, arguments = _arguments_slot(text)
    if arguments is None:
        text = re.sub("first value|second value", "@value@", re.sub("probe_[ab]", "@key@", text))
    if "@name@" not in text or not (found := _repeated(text) if parallel else ("", text, None, "")):
        return None
    start, form, between, end = found
    if arguments is None:
        if not (tagged := _tags(form, write)):
            return None
        form, arguments = tagged
    if not start.strip():
        # Closing markup that only the last call has, such as a line break, is no part of the format.
        start, end = "", ""
    if form.count("@args@") != 1:
        return None
    shown = ToolFormat(forms=(form,), arguments=arguments, start=start, between=between, end=end, ordinary=ordinary)
    read = shown.read_call(write(_HARD, 1).removeprefix(start), {})
    return declared.as_models_write(shown) if read and read[:2] == (NAME, _HARD) else None


def _arguments_slot(text: str) -> tuple[str, Arguments | None]:
    """`text` with @args@ in place of the arguments, unless each argument has tags of its own."""
    if found := _JSON.search(text):
        indent, colon, comma = found.groups()
        return _JSON.sub("@args@", text), JsonObject(None if indent else (comma, colon))
    if found := _MARKED.search(text):
        return _MARKED.sub("@args@", text), MarkedObject(found[1])
    if _KEYWORDS.search(text):
        return _KEYWORDS.sub("@args@", text), Keywords()
    return text, None


def _repeated(text: str, slots: re.Pattern[str] = markup.SLOT) -> tuple[str, str, str, str] | None:
    """Take apart a text in which something stands twice: what is before, the thing, what is between, what is after."""
    found = list(slots.finditer(text))
    first, second = found[: len(found) // 2], found[len(found) // 2 :]
    if not first or [slot[0] for slot in first] != [slot[0] for slot in second]:
        return None
    before, joint, after = text[: first[0].start()], text[first[-1].end() : second[0].start()], text[second[-1].end() :]
    closing = markup.common_start(joint, after)
    opening = markup.common_end(before, joint := joint.removeprefix(closing))
    thing = opening + text[first[0].start() : first[-1].end()] + closing
    return before.removesuffix(opening), thing, joint.removesuffix(opening), after.removeprefix(closing)


def _tags(form: str, write: Write) -> tuple[str, Tags] | None:
    if not (found := _repeated(form, re.compile("@key@|@value@"))):
        return None
    head, pair, between, tail = found
    before_text, _, after = pair.partition("@value@")
    opening, has_key, _ = before_text.partition("@key@")
    # Some templates name each value's type in its tag.
    sample = write({"probe_a": 4711, "probe_b": [4711]}, 1)
    number, array = (
        re.search(rf"{key}(.*?){value}", sample, re.S) for key, value in (("probe_a", "4711"), ("probe_b", r"\["))
    )
    if not (has_key and number and array) or between.strip() or not after.strip() or "@" in after:
        return None
    joint = number[1]
    if joint != array[1]:
        joint = markup.common_start(joint, array[1]) + "@type@" + markup.common_end(joint, array[1])
    tags = Tags(before_text, f"{opening}@key@{joint}", after)
    return f"{head}@args@{tail}", replace(tags, cdata="<![CDATA[" in write(_HARD, 1))
