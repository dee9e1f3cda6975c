"""Checks a request and fits it to the window, before any inference."""

import secrets
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, TypedDict

from turnchain.engines.images import read_images
from turnchain.engines.protocol import Engine, Task
from turnchain.engines.settings import LLAMA_CPP_SAMPLING, MAX_SEED, Sampling
from turnchain.errors import (
    ContextOverflowError,
    ConversationWarning,
    CounterError,
    MessageError,
    SettingError,
    SystemPromptError,
)
from turnchain.messages.assembly import warn_if_asked_twice
from turnchain.messages.canonical import digest, parse
from turnchain.messages.history import History
from turnchain.messages.message import Message, check_text
from turnchain.messages.tools import read_schema, read_tools
from turnchain.prompt.request import Prompt
from turnchain.trimming.trim import fit
from turnchain.trimming.window import Window, wrap_question

Overflow = Literal["error", "trim"]
FOLDED_SYSTEM = "folded_system"
SAMPLING_NAMES = frozenset(item.name for item in fields(Sampling))
_STAND_IN = "A few words stand in for whatever comes next."


@dataclass(frozen=True)
class Profile:
    """A reusable way to ask. The prefix and suffix wrap the current question only, and stay out of the history."""

    system_prompt: str = ""
    prefix: str = ""
    suffix: str = ""

    def __post_init__(self) -> None:
        for name, text in asdict(self).items():
            check_text(text, f"A profile's {name}")


class Options(TypedDict, total=False):
    """What `generate` and its kin take. docs/model.md describes each."""

    history: Any
    system_prompt: str | None
    profile: Profile | None
    tools: Sequence[Any] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    schema: Any
    grammar: str | None
    images: Any
    template_options: Mapping[str, Any] | None
    overflow: Overflow | None
    conversation: str | None
    adjustments: Sequence[str]
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: Sequence[str] | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None


def logprobs_option(logprobs: bool | int | None, top_logprobs: int | None) -> int | None:
    """Our one option, for the pair that both frameworks have from OpenAI."""
    if logprobs is False:
        return None
    if top_logprobs is not None:
        return top_logprobs
    return 0 if logprobs is True else logprobs


def reply_reserve(context_limit: int, max_tokens: int | None) -> int:
    return min(context_limit // 4, 1024) if max_tokens is None else max_tokens


@dataclass(kw_only=True)
class Plan:
    window: Window
    has_history: bool
    template: Prompt
    """The prompt, less its messages."""
    sampling: Sampling
    system_prompt: str
    profile: Profile
    overflow: Overflow
    output_class: Any
    conversation: str | None
    tool_choice: str
    adjustments: list[str]
    inputs: dict[str, Any] = field(default_factory=dict)
    alone: bool = False

    @classmethod
    def read(cls, prompt: Any, options: Mapping[str, Any]) -> "Plan":
        """Everything that can be checked without an engine."""
        if unknown := options.keys() - Options.__annotations__.keys():
            raise SettingError(f"Unknown option {', '.join(sorted(unknown))}. docs/model.md lists them all.")
        given = {name: value for name, value in options.items() if value is not None}
        window = Window.of(prompt)
        if "history" in given:
            earlier = given["history"]
            earlier = Window.of(earlier if hasattr(earlier, "to_history") else History.of(earlier))
            if len(window.source) == 1:
                warn_if_asked_twice(earlier.source, window.source[0])
            window = replace(earlier.extended(window.history), images=window.images)
        plan = cls(
            window=window,
            has_history="history" in given or not isinstance(prompt, str),
            template=_read_template(given, window.images),
            sampling=Sampling(**{name: given[name] for name in SAMPLING_NAMES & given.keys()}),
            system_prompt=given.get("system_prompt", ""),
            profile=given.get("profile", Profile()),
            overflow=given.get("overflow", "error"),
            output_class=given["schema"] if hasattr(given.get("schema"), "model_validate_json") else None,
            conversation=given.get("conversation"),
            tool_choice=given.get("tool_choice", "auto"),
            adjustments=list(given.get("adjustments", ())),
        )
        plan._check()
        plan._hash_inputs()
        return plan

    def _check(self) -> None:
        check_text(self.system_prompt, "system_prompt")
        if self.overflow not in ("error", "trim"):
            raise SettingError(f'overflow must be "error" or "trim", not {self.overflow!r}.')
        if not isinstance(self.profile, Profile):
            raise SettingError(f"profile must be a Profile, not {type(self.profile).__name__}.")
        sources = {
            "the history": FOLDED_SYSTEM not in self.adjustments and self.window.source.system,
            "system_prompt": self.system_prompt,
            "the profile": self.profile.system_prompt,
        }
        if len(named := [name for name, text in sources.items() if text]) > 1:
            raise SystemPromptError(f"There is a system prompt in {' and in '.join(named)}. Keep only one.")

    def _hash_inputs(self) -> None:
        template = self.template
        values = {
            "question": self.question and self.question.to_dict(),
            "system_prompt": self.system_prompt,
            "profile": self.profile != Profile() and asdict(self.profile),
            "context": self.window.context,
            "tools": template.tools,
            "schema": template.schema is not None and [template.schema],
            "grammar": template.grammar,
            "template_options": template.options,
        }
        self.inputs = {name: digest(value) for name, value in values.items() if value}
        if template.images:
            self.inputs["images"] = [digest(image) for image in template.images]

    def warn_of_miswiring(self) -> None:
        tip, earlier = self.window.source.tip, self.earlier.tip
        if not self.window.history:
            raise MessageError("There are no messages to answer.")
        if tip.message.role not in ("user", "tool"):
            problem = f"The request ends in a message from the {tip.message.role}, not in a question or a tool result."
        elif earlier.length and not earlier.last_user and earlier.message.role == "assistant":
            problem = "The history holds replies but no questions. Add reply.turn to it, not the reply's text alone."
        else:
            return
        warnings.warn(problem, ConversationWarning, stacklevel=5)

    @property
    def question(self) -> Message | None:
        tip = self.window.source.tip
        return tip.message if tip.length and tip.last_user == tip.length else None

    @property
    def earlier(self) -> History:
        """What `messages_sha256` covers."""
        return self.window.source[:-1] if self.question else self.window.source

    def prompt(self, kept: History) -> Prompt:
        """What the engine is shown for these messages."""
        shown = wrap_question(kept, self.profile.prefix, self.profile.suffix)
        if system := self.system_prompt or self.profile.system_prompt:
            joined = "\n\n".join(filter(None, [system, shown.system]))
            shown = History.raw([Message("system", joined), *list(shown)[shown.system is not None :]])
        return replace(self.template, messages=shown)

    def parse(self, text: str) -> Any:
        """The value in an answer that matches the schema. ValueError says what is wrong with any other."""
        if self.output_class:
            return self.output_class.model_validate_json(text)
        from turnchain.prompt.validation import problem

        if reason := problem(value := parse(text), self.template.schema or {}):
            raise ValueError(reason)
        return value

    def is_answer(self, text: str) -> bool:
        try:
            self.parse(text)
        except ValueError:
            return False
        return True

    def count(self, engine: Engine, kept: History) -> int:
        if (tokens := engine.count(self.prompt(kept)) if kept else 0) is None:
            raise CounterError(
                "This server cannot count this prompt. Upgrade llama-server, or trim with another counter."
            )
        return tokens

    def task(self, engine: Engine) -> Task:
        """Fill in the defaults and apply the budget rule."""
        facts, wanted = engine.facts(), self.sampling.max_tokens
        limit = facts.context_limit
        if limit and self.overflow == "trim":
            budget = max(limit - reply_reserve(limit, wanted), 0)
            try:
                fitted = fit(self.window, budget, lambda kept: self.count(engine, kept))
            except CounterError:
                pass  # The server's own check remains.
            else:
                if fitted.dropped != self.window.dropped or not self.window.upcoming:
                    self.window = fitted
        prompt = self.prompt(self.window.history)
        if limit and (tokens := engine.count(prompt)) is not None:
            if tokens + (wanted or 1) > limit:
                raise ContextOverflowError(
                    f"The prompt's {tokens} tokens and {wanted or 1} for the reply exceed the window of {limit}. "
                    'Trim the messages, pass overflow="trim", lower max_tokens, or raise n_ctx.',
                    {"prompt": tokens, "reply": wanted or 1},
                )
            wanted = wanted or limit - tokens
        defaults = {
            **LLAMA_CPP_SAMPLING,
            **facts.sampling,
            "max_tokens": wanted,
            "seed": secrets.randbelow(MAX_SEED + 1),
        }
        self.sampling = Sampling(**defaults | {name: v for name, v in vars(self.sampling).items() if v is not None})
        source = self.window.source
        opening = next((m.content for m in source[:256] if m.role == "user" and not m.pinned), "")
        return Task(
            prompt=prompt,
            sampling=self.sampling,
            conversation=digest(["conversation", str(self.conversation or opening)])[:32],
            named=bool(self.conversation),
            id_seed=source.sha256,
            alone=self.alone,
        )

    def likely_next(self, answered: History) -> Iterator[Prompt]:
        """The next turn's prompt as the window stands, and as it will stand after a cut that is near."""
        calls = answered[-1].tool_calls
        following = [Message("tool", _STAND_IN, tool_call_id=call.id) for call in calls] or [Message("user", _STAND_IN)]
        whole = answered + following
        for dropped in (lambda: self.window.dropped, self.window.upcoming):
            if dropped and (indices := dropped()) is not None:
                prompt = self.prompt(wrap_question(whole.without(indices), self.window.context if calls else ""))
                yield prompt if calls else replace(prompt, images=())


def _read_template(given: dict[str, Any], images: tuple[bytes, ...]) -> Prompt:
    tools, choice = read_tools(given.get("tools")), given.get("tool_choice", "auto")
    names = [tool["function"]["name"] for tool in tools]
    if choice in names and choice not in ("auto", "none", "any"):
        choice = f"name:{choice}"
    elif choice not in ("auto", "none") and not (names and choice in ("any", "required")):
        raise SettingError(
            f'tool_choice must be "auto", "none" or, with tools, "any" or one of {names}; not {choice!r}.'
        )
    if "grammar" in given:
        check_text(given["grammar"], "grammar")
        if "schema" in given or (tools and choice != "none"):
            raise SettingError("A grammar cannot be combined with a schema or with tools.")
    options = read_schema(given.get("template_options", {}))
    if reserved := options.keys() & {"messages", "tools"}:
        raise SettingError(f"template_options cannot replace {', '.join(reserved)}.")
    return Prompt(
        tools=[] if choice == "none" else tools,
        tool_choice={"none": "auto", "required": "any"}.get(choice, choice),
        parallel_tool_calls=bool(given["parallel_tool_calls"]) if "parallel_tool_calls" in given else None,
        schema=read_schema(given["schema"]) if "schema" in given else None,
        grammar=given.get("grammar"),
        images=read_images([*images, *read_images(given.get("images", ()))]),
        options=options,
    )
