"""Request: all that a caller has asked for, checked before any engine is touched."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from turnchain.engines.images import read_images
from turnchain.engines.protocol import Engine
from turnchain.engines.sampling import Sampling, read_sampling
from turnchain.errors import CounterError, ImageError, MessageError, SettingError, SystemPromptError
from turnchain.messages import canonical, frames
from turnchain.messages.assembly import warn_if_asked_twice
from turnchain.messages.blocks import IMAGE_KINDS, kind_of
from turnchain.messages.history import History
from turnchain.messages.message import Inputs, Message, check_text
from turnchain.messages.tools import read_schema, read_tools
from turnchain.model.options import Options, Overflow, Profile
from turnchain.prompt.request import Prompt
from turnchain.trimming.edits import Edits, wrap_question
from turnchain.trimming.window import FOLDED_SYSTEM, Window


@dataclass(frozen=True, kw_only=True)
class Request:
    window: Window
    has_history: bool
    shape: Prompt
    """The prompt, less its messages."""
    images: tuple[bytes, ...]
    """Those that were given as an option. They belong to the current question."""
    sampling: Sampling
    system_prompt: str
    profile: Profile
    overflow: Overflow
    output_class: Any
    conversation: str | None
    tool_choice: str
    is_replay: bool = False

    @classmethod
    def read(cls, prompt: Any, options: Mapping[str, Any]) -> Request:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise SettingError(f"Unknown option {', '.join(sorted(unknown))}. docs/model.md lists them all.")
        given = {name: value for name, value in options.items() if value is not None}
        window, images = Window.of(prompt), read_images(given.get("images", ()))
        if "history" in given:
            window = _after_history(given["history"], window)
        if images and window.source.tip.last_user:
            window = replace(window, source=_with_images(window.source, images))
        return cls(
            window=window,
            has_history="history" in given or not isinstance(prompt, str),
            shape=_read_shape(given),
            images=images,
            sampling=read_sampling(given),
            system_prompt=given.get("system_prompt", ""),
            profile=given.get("profile", Profile()),
            overflow=given.get("overflow", "error"),
            output_class=given["schema"] if hasattr(given.get("schema"), "model_validate_json") else None,
            conversation=given.get("conversation"),
            tool_choice=given.get("tool_choice", "auto"),
        )

    def __post_init__(self) -> None:
        check_text(self.system_prompt, "system_prompt")
        if self.overflow not in ("error", "trim"):
            raise SettingError(f'overflow must be "error" or "trim", not {self.overflow!r}.')
        if not isinstance(self.profile, Profile):
            raise SettingError(f"profile must be a Profile, not {type(self.profile).__name__}.")
        sources = {
            "the history": FOLDED_SYSTEM not in self.window.adjustments and self.window.source.system,
            "system_prompt": self.system_prompt,
            "the profile": self.profile.system_prompt,
        }
        if len(named := [name for name, text in sources.items() if text]) > 1:
            raise SystemPromptError(f"There is a system prompt in {' and in '.join(named)}. Keep only one.")

    def miswiring(self) -> str | None:
        """Raises if the request cannot be answered, and says what is odd about one that can."""
        tip, earlier = self.window.source.tip, self.earlier.tip
        if not self.window.history:
            raise MessageError("There are no messages to answer.")
        if self.question and any(kind_of(canonical.parse(text)) in IMAGE_KINDS for text in self.question.attachments):
            raise ImageError("An image block names a URL or a file, which turnchain never opens. Send its bytes.")
        if tip.message.role not in ("user", "tool"):
            return f"The request ends in a message from the {tip.message.role}, not in a question or a tool result."
        if earlier.length and not earlier.last_user and earlier.message.role == "assistant":
            return "The history holds replies but no questions. Add reply.turn to it, not the reply's text alone."
        return None

    @property
    def question(self) -> Message | None:
        tip = self.window.source.tip
        return tip.message if tip.length and tip.last_user == tip.length else None

    @property
    def earlier(self) -> History:
        """What `messages_sha256` covers."""
        return self.window.source[:-1] if self.question else self.window.source

    @cached_property
    def _inputs(self) -> dict[str, Any]:
        """All that shapes the prompt besides the messages, under the names that `replay` takes."""
        values = {
            "system_prompt": self.system_prompt,
            "profile": self.profile != Profile() and asdict(self.profile),
            "context": self.window.context,
            "summary": self.window.summary and self.window.summary.to_dict(),
            "tools": self.shape.tools,
            "schema": self.shape.schema,
            "grammar": self.shape.grammar,
            "template_options": self.shape.options,
        }
        return {name: value for name, value in values.items() if value or (name == "schema" and value is not None)}

    @cached_property
    def hashes(self) -> dict[str, Any]:
        """The receipt's `inputs`."""
        values: dict[str, Any] = {"question": self.question.to_dict(with_images=False)} if self.question else {}
        values |= {name: [value] if name == "schema" else value for name, value in self._inputs.items()}
        hashes: dict[str, Any] = {name: canonical.digest(value) for name, value in values.items()}
        question = self.window.source.last_question
        images = question.images if question else self.images
        return hashes | ({"images": list(map(canonical.digest, images))} if images else {})

    @property
    def kept(self) -> Inputs:
        """What stays beside the reply, so that it can be made again."""
        named = ((name, canonical.dumps(value)) for name, value in self._inputs.items())
        of_summary = self.window.summary.named_inputs if self.window.summary else ()
        return (*named, *of_summary, *frames.likely_opening(self.window.source))

    def prompt(self, engine: Engine, kept: History) -> Prompt:
        """What the engine is shown for these messages."""
        shown = wrap_question(_with_images(kept, self.images), self.profile.prefix, self.profile.suffix)
        if system := self.system_prompt or self.profile.system_prompt:
            joined = "\n\n".join(filter(None, [system, shown.system]))
            shown = History.raw([Message("system", joined), *list(shown)[shown.system is not None :]])
        # A question about an image is refused by a model that cannot see. Any other image gives way to a note.
        asks_about_image = bool(shown) and shown[-1].role == "user" and bool(shown[-1].images)
        return replace(self.shape, messages=shown, shows_images=asks_about_image or engine.facts().vision)

    def count(self, engine: Engine, kept: History) -> int:
        if (tokens := engine.count(self.prompt(engine, kept)) if kept else 0) is None:
            raise CounterError(
                "This server cannot count this prompt. Upgrade llama-server, or trim with another counter."
            )
        return tokens

    def parse(self, text: str) -> Any:
        """The value in an answer that matches the schema. ValueError says what is wrong with any other."""
        return self.output_class.model_validate_json(text) if self.output_class else self._valid_json(text)

    def is_answer(self, text: str) -> bool:
        """By the schema alone, which is all that a replay has."""
        try:
            self._valid_json(text)
        except ValueError:
            return False
        return True

    def _valid_json(self, text: str) -> Any:
        from turnchain.prompt.validation import problem

        if reason := problem(value := canonical.parse(text), self.shape.schema or {}):
            raise ValueError(reason)
        return value


def _after_history(history: Any, window: Window) -> Window:
    earlier = Window.of(history if hasattr(history, "to_history") else History.of(history))
    if len(window.source) == 1:
        warn_if_asked_twice(earlier.source, window.source[0])
    whole = earlier.extended(window.source)
    if window.edits == Edits():
        return whole
    return replace(
        whole,
        edits=whole.edits.joined(window.edits.shifted(len(earlier.source))),
        passages=window.passages,
        upcoming=None,
    )


def _with_images(history: History, images: tuple[bytes, ...]) -> History:
    """`history` with `images` on its current question, unless they are there already."""
    position = history.tip.last_user - 1
    if not images or (position >= 0 and history[position].images[-len(images) :] == images):
        return history
    if position < 0:
        return history.append("user", "", images=images)
    question, *rest = history.tip.since(position)
    return history[:position].joined(History.raw([replace(question, images=question.images + images), *rest]))


def _read_shape(given: dict[str, Any]) -> Prompt:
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
        options=options,
    )
