"""A grammar never changes a right reply, in either dialect, and does repair a wrong one."""

import json
import random
from functools import cache

import pytest

from tests.support import upstream
from tests.support.formats import NATIVE, calls_of, passes, read, shipped
from turnchain import History, Model
from turnchain.cli.starter import starter_model
from turnchain.engines.local.constraint import _Gbnf
from turnchain.messages.tools import read_tools
from turnchain.prompt.formats.arguments import JsonObject, Keywords, MarkedObject
from turnchain.prompt.grammar.gbnf import to_gbnf
from turnchain.prompt.request import Delta, Prompt
from turnchain.prompt.validation import problem

NODE = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}}},
}
PROPERTIES = {
    "city": {"type": "string"},
    "city_code": {"type": "string", "pattern": "^(?!x)[^a-z]+$"},
    "größe": {"type": "number", "minimum": -1e9},
    "nights": {"type": "integer"},
    "pets": {"type": "boolean"},
    "seat": {"enum": ["aisle", "a/b", "côté", "🦉"]},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    "tree": {"$ref": "#/$defs/Node"},
    "extra": {"type": "object"},
}
LETTERS = [
    "a",
    "Z",
    " ",
    "ü",
    "森",
    "🦉",
    '"',
    "'",
    "\\",
    "/",
    "\n",
    "\t",
    "<",
    ">",
    "{",
    "}",
    "]",
    ",",
    ":",
    "=",
    ")",
    "0",
]


def tool(keys):
    properties = {key: PROPERTIES[key] for key in keys}
    parameters = {"type": "object", "properties": properties, "required": keys[:2], "$defs": {"Node": NODE}}
    return {"name": "trip.book", "description": "Book.", "parameters": parameters}


def any_value(key, chance):
    def text():
        return "".join(chance.choices(LETTERS, k=chance.randrange(8)))

    return {
        "city": text,
        "city_code": lambda: chance.choice(["007", "Ü-1", "1.5"]),
        "größe": lambda: chance.choice([0, -2.5, 1e-7, 3e20, 12]),
        "nights": lambda: chance.randrange(-50, 5000),
        "pets": lambda: chance.random() < 0.5,
        "seat": lambda: chance.choice(PROPERTIES["seat"]["enum"]),
        "limit": lambda: chance.choice([None, 7]),
        "tags": lambda: sorted({text() for _ in range(chance.randrange(3))}),
        "tree": lambda: {"kids": [{"id": 1, "kids": []}, {}], "id": 2},
        "extra": lambda: {"k": [None, True, text(), {"n": 1}], "other-key": 0.5},
    }[key]()


class Speller:
    """Writes a value in one of its many valid spellings, and an object's keys in any order."""

    def __init__(self, chance, separators=(", ", ": "), python=False, quote=""):
        self.chance, self.separators, self.python, self.quote = chance, separators, python, quote

    def shuffled(self, mapping):
        return self.chance.sample(list(mapping.items()), len(mapping))

    def value(self, value):
        comma, colon = self.separators
        if isinstance(value, dict):
            return "{" + comma.join(self.key(k) + colon + self.value(v) for k, v in self.shuffled(value)) + "}"
        if isinstance(value, list):
            return "[" + comma.join(map(self.value, value)) + "]"
        if isinstance(value, str):
            return self.text(value)
        if value is None or isinstance(value, bool):
            return self.chance.choice([json.dumps, repr][: 1 + self.python])(value)
        forms = [json.dumps(value), f"{value:.17e}", f"{value:.17E}"]
        return self.chance.choice(forms + [f"{value}.0", f"{value}e0"] * isinstance(value, int))

    def key(self, key):
        return key if self.quote else json.dumps(key, ensure_ascii=self.chance.random() < 0.5)

    def text(self, text):
        if self.quote:
            return self.quote + text + self.quote
        if self.python and self.chance.random() < 0.5:
            return repr(text)
        return '"' + "".join(map(self.character, text)) + '"'

    def character(self, character):
        units = character.encode("utf-16-be").hex(" ", 2).split()
        forms = [json.dumps(character, ensure_ascii=False)[1:-1]] * 3 + ["\\/"] * (character == "/")
        return self.chance.choice(forms + ["".join("\\u" + case(unit) for unit in units) for case in (str, str.upper)])


def written_arguments(kind, arguments, chance):
    if isinstance(kind, JsonObject):
        return Speller(chance, kind.separators or (",\n    ", ": ")).value(arguments)
    if isinstance(kind, MarkedObject):
        return Speller(chance, (",", ":"), python=True, quote=kind.markup).value(arguments)
    speller = Speller(chance, chance.choice([(", ", ": "), (",", ":")]), python=True)
    if isinstance(kind, Keywords):
        return ", ".join(f"{key}={speller.value(value)}" for key, value in speller.shuffled(arguments))
    tags = []
    for key, value in speller.shuffled(arguments):
        before = kind.before_text if isinstance(value, str) else kind.before_other.replace("@type@", "number")
        text = value if isinstance(value, str) else speller.value(value)
        text = f"<![CDATA[{text}]]>" if kind.cdata and isinstance(value, str) and chance.random() < 0.5 else text
        tags.append(before.replace("@key@", key) + text + kind.after)
    return "".join(tags)


def written_calls(format, calls, chance):
    def call(name, arguments):
        form = chance.choice(format.forms).replace("@name@", name).replace("@id@", "a1B2c3D4e").replace("@index@", "12")
        return form.replace("@args@", written_arguments(format.arguments, arguments, chance))

    return format.start + (format.between or "").join(call(*one) for one in calls) + format.end


@cache
def model():
    return Model(starter_model())


def engine():
    return model().engine()


def verdicts(template, prompt, text):
    """What llguidance says in process, and what llama.cpp says of the grammar that a server gets."""
    grammar, reader = template.grammar(prompt, ""), template.reader(prompt, "", id_seed="")
    gbnf = to_gbnf(grammar.watching() if prompt.may_call else grammar.held())
    return (
        passes(engine(), engine()._grammars.constraint(grammar), text, reader),
        passes(engine(), _Gbnf(engine().vocabulary, gbnf), text),
    )


def distinct_formats():
    def description(format):
        return format.forms, format.start, format.between, format.end, format.arguments.markup

    return list({description(shipped(name).format): name for name in NATIVE}.values())


@pytest.mark.parametrize("name", [*distinct_formats(), "microsoft-Phi-3.5-mini-instruct"])
def test_any_valid_call_passes_the_grammar_and_parses_back_wherever_it_is_split(name):
    template, chance = shipped(name), random.Random(name)
    for round in range(8):
        keys = chance.sample(list(PROPERTIES), chance.choice([3, 6, 10]))
        count = 1 if template.format.between is None else chance.randint(1, 2)
        given = (keys[:2] + chance.sample(keys[2:], chance.randint(0, len(keys) - 2)) for _ in range(count))
        calls = [("trip.book", {key: any_value(key, chance) for key in some}) for some in given]
        text, tools = written_calls(template.format, calls, chance), [tool(keys), {"name": "trip"}]
        prompt = Prompt(tools=read_tools(tools), tool_choice=("auto", "any")[round % 2], parallel_tool_calls=True)
        assert verdicts(template, prompt, text) == (True, True), text
        cuts = sorted(chance.sample(range(len(text)), 5))
        for pieces in ([text], list(text), [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]):
            delta = read(template, pieces, tools)
            assert (calls_of(delta), delta.text, delta.invalid_calls) == (calls, "", ()), text


@pytest.mark.parametrize("name", distinct_formats())
@pytest.mark.parametrize("choice", ["auto", "any"])
def test_a_wrong_type_choice_or_key_is_not_let_through(name, choice):
    template, chance = shipped(name), random.Random(0)
    prompt = Prompt(tools=read_tools([tool(["nights", "seat", "pets"])]), tool_choice=choice)
    good = {"nights": 3, "seat": "aisle"}
    for arguments in (good, good | {"nights": "three"}, good | {"seat": "roof"}, good | {"wifi": 1}, {"nights": 3}):
        text = written_calls(template.format, [("trip.book", arguments)], random.Random(chance.random()))
        if choice == "auto" and text.find("trip.book") > text.find("nights"):
            continue  # Until its name comes, this may be a tool that was not offered. It is validated afterwards.
        assert verdicts(template, prompt, text) == (arguments is good,) * 2, text


HERMES, PLAIN = "Qwen-Qwen3-0.6B", "microsoft-Phi-3.5-mini-instruct"
CALL = '<tool_call>\n{"name": "trip", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    "text",
    [
        "No tool < is <tool needed.",
        f"First this.\n{CALL}\n",
        f"{CALL}\nAnd then words.\n{CALL}",
        "<think>I might use <tool_call> here.</think>No.",
        CALL.replace("trip", "tripod").replace("{}", '{"legs": [3]}'),
    ],
)
def test_around_its_calls_a_model_is_free(text):
    assert verdicts(shipped(HERMES), Prompt(tools=read_tools([{"name": "trip"}])), text) == (True, True)


def test_a_forced_call_is_to_a_tool_that_was_offered_and_a_single_one_ends_the_reply():
    tools = read_tools([{"name": "trip"}])
    assert (
        verdicts(shipped(HERMES), Prompt(tools=tools, tool_choice="any"), CALL.replace("trip", "tri")) == (False,) * 2
    )
    assert verdicts(shipped(HERMES), Prompt(tools=tools, parallel_tool_calls=False), CALL + CALL) == (False, False)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "string", "format": "date"}, '"14 Feb 2026"'),
        ({"type": "string", "format": "date-time"}, '"noon"'),
        ({"type": "string", "pattern": "^[A-Z]{3}$"}, '"EURO"'),
        ({"type": "string", "pattern": "^\\p{Lu}(?!x)"}, '"Üx"'),
        ({"type": "string", "maxLength": 3}, '"Tom Baker"'),
        ({"type": "integer", "maximum": 120}, "150"),
        ({"type": "integer"}, "2.5"),
        ({"enum": [1, 2, 3]}, "10"),
        ({"type": "array", "uniqueItems": True}, "[1, 1]"),
    ],
)
def test_a_wrong_value_is_not_bent_into_a_valid_one_but_refused_whole(schema, text):
    assert verdicts(shipped(PLAIN), Prompt(schema=schema), text) == (True, True)
    assert problem(json.loads(text), schema)


@pytest.mark.parametrize("thinks", [False, True])
def test_an_answer_that_is_asked_for_as_a_tools_arguments_is_read_as_the_answer(thinks):
    template, schema = shipped(HERMES), {"title": "A trip", "properties": {"to": {"description": "Where."}}}
    prompt = Prompt(messages=History("Hi"), schema=schema, options={"enable_thinking": thinks})
    rendered, head = template.render(prompt), '<tool_call>\n{"name": "A_trip", "arguments":'
    assert '"Where."' in rendered and rendered.endswith(head) != thinks
    reply = f"<think>Hmm.</think>\n\n{head}" * thinks + ' {"to": "}\\""}}\n'
    assert passes(engine(), engine()._grammars.constraint(template.grammar(prompt, rendered)), reply)
    reader = template.reader(prompt, rendered, id_seed="")
    assert sum(map(reader.feed, reply), Delta()) == Delta(text='{"to": "}\\""}', thinking="Hmm." * thinks)


@pytest.mark.parametrize(("written", "meant"), [('{"a": 117', "}"), ('{"a": "Oslo', '"}')])
def test_a_model_that_closes_an_object_too_soon_is_not_made_to_prolong_its_value(written, meant):
    schema = {"properties": {"a": {}, "b": {}}, "required": ["a", "b"]}
    constraint = engine()._grammars.constraint(shipped(PLAIN).grammar(Prompt(schema=schema), ""))
    for token in model().tokenize(written):
        constraint.consume(token, 0)
    (refused,) = model().tokenize(meant)
    allowed = (~constraint.forbidden(engine().vocabulary.size, refused)).nonzero()[0]
    assert not constraint.allows(refused)
    assert {engine().vocabulary.piece(token)[:1] for token in allowed} == {meant[:1].replace("}", ",").encode()}


MANY = {f"k{n}": {"type": "integer"} for n in range(70)}


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"properties": {"a": {"$ref": "#/nowhere"}, "b": {"type": "integer"}}}, {"a": [{}], "b": 1}, {"b": "x"}),
        ({"properties": {"a": {"$ref": "http://127.0.0.1:9/s"}}, "required": ["a"]}, {"a": 1}, {}),
        ({"properties": {"a": {"type": "dict", "required": True}, "b": {"type": "null"}}}, {"a": 1}, {"b": 1}),
        ({"type": "array", "items": {"type": "string"}, "enum": ["a", "b"]}, ["a"], "a"),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}, "required": ["b"]}]}, {"b": 1, "a": 1}, {}),
        (
            {"type": "array", "prefixItems": [{"type": "string"}, {"type": "null"}], "minItems": 2, "maxItems": 2},
            ["", None],
            [1, 1],
        ),
        ({"type": "array", "minItems": 2, "maxItems": 3}, [1, 2, 3], [1]),
        ({"type": "object", "additionalProperties": {"type": "boolean"}}, {"any": True}, {"any": 1}),
        (
            {"oneOf": [{"properties": {"k": {"const": k}, k: {}}, "required": ["k"]} for k in "ab"]},
            {"b": 1, "k": "b"},
            {"k": "c"},
        ),
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": "string", "format": "date-time"}, "2026-02-14T10:00:00", 1),
        ({"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}}]}, [[None], None], [1]),
        ({"enum": [f"label {n}" for n in range(3000)]}, "label 2999", "label 3000"),
        ({"properties": MANY, "required": list(MANY)}, dict.fromkeys(reversed(MANY), 1), {"k1": 1}),
    ],
    ids=range(14),
)
def test_odd_schemas_loosen_only_what_cannot_be_held(schema, right, wrong):
    for value in (right, wrong):
        assert verdicts(shipped(PLAIN), Prompt(schema=schema), json.dumps(value)) == (value is right,) * 2
        assert (problem(value, schema) is None) == (value is right)


@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [
        ('root ::= text "."\ntext ::= [^\\n]+', "One. Two.", "One"),
        ("arithmetic", "(a1 +2) *x = 7\n", "1 +\n"),
        ('# root\nroot ::= "root" [root] | "(" root ")"', "((rootr))", "(root)"),
    ],
)
def test_gbnf_means_what_it_means_to_llama_cpp_after_any_thinking(grammar, right, wrong):
    grammar = (upstream.source() / "grammars/arithmetic.gbnf").read_text() if grammar == "arithmetic" else grammar
    for rendered, lead in (("</think>", ""), ("<think>\n", "Hmm.</think>\n\n")):
        for text in (right, wrong):
            constraint = engine()._grammars.constraint(shipped(HERMES).grammar(Prompt(grammar=grammar), rendered))
            assert passes(engine(), constraint, lead + text) == (text is right)
