"""Guessing ahead, on replies that copy from their prompt and on one that does not. The prompt is already cached."""

import inspect
import textwrap

from benchmarks.harness import Result
from benchmarks.material import passage
from turnchain import Model

TOKENS = 200
NOTE = {
    "name": "save_note",
    "description": "Save a note, word for word.",
    "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
}


def jobs(subject):
    """Each one's prompt, options and target."""
    code = inspect.getsource(textwrap.indent)
    return {
        "an edit": (f"```python\n{code}```\nRename `prefix` to `margin`, and give the whole function.", {}, 1.4),
        "a tool's argument": (f"Save this note: {passage(110, 3)}", {"tools": [NOTE], "tool_choice": "any"}, None),
        "a quotation": (f"{passage(150, 9)}\n\nQuote the text above word for word.", {}, None),
        "a story": ("Tell me a long story.", {"temperature": 0.8, "logit_bias": subject.endless}, 0.98),
    }


def in_turns(subject, settings, prompt, options, runs):
    """The seconds a token with and without guesses, on the same seeds. The first round warms up."""
    options = {"max_tokens": TOKENS, "temperature": 0} | options
    models = [Model(**subject.local, speculate=on, prepare=False, **settings) for on in (True, False)]
    results = [Result([]), Result([])]
    for seed in range(runs + 1):
        for model, result in zip(models, results, strict=True):
            receipt = model.generate(prompt, seed=seed, **options).receipt
            seconds = receipt.timings["total_s"]
            result.seconds += [seconds / receipt.output_tokens] if seed else []
            result.notes["tokens"] = receipt.output_tokens
    return results


def run(report):
    for subject in report.subjects:
        report.section(f"Guessing ahead on {subject.title}, per token")
        for mode, settings in (("", {}), (", exact=False", {"exact": False}))[: report.size(2, 1)]:
            for name, (prompt, options, target) in jobs(subject).items():
                guessing, plain = in_turns(subject, settings, prompt, options, report.size(3, 2))
                report.show(f"{name}{mode}", guessing)
                report.show("the same, `speculate=False`", plain)
                report.ratio(f"Guessing {name} on {subject.title}{mode}", plain.mean, guessing.mean, target)
