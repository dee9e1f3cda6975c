"""The in-process engine. The vocabulary loads on the first count, and the weights on the first reply."""

import hashlib
import threading
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnchain.engines.files import find, locate
from turnchain.engines.local import chunks, kernels
from turnchain.engines.local.cache import Cache, Disk
from turnchain.engines.local.chunks import Chunk, Picture
from turnchain.engines.local.constraint import Grammars
from turnchain.engines.local.context import Interrupt, thread_count
from turnchain.engines.local.guesses import Guesser
from turnchain.engines.local.header import has_tensor
from turnchain.engines.local.job import Job
from turnchain.engines.local.memory import Sizes
from turnchain.engines.local.native import edition, llama, shared
from turnchain.engines.local.pool import Pool
from turnchain.engines.local.sampler import Sampler
from turnchain.engines.local.scheduler import Scheduler
from turnchain.engines.local.sequence import KVSequence
from turnchain.engines.local.vocabulary import Vocabulary
from turnchain.engines.local.weights import Fingerprint, Weights
from turnchain.engines.progress import Tracker
from turnchain.engines.protocol import Facts, Listener, Task
from turnchain.engines.settings import LocalSettings
from turnchain.errors import EngineError, ImageError, ModelClosedError, ModelLoadError, TemplateError
from turnchain.messages.canonical import digest
from turnchain.prompt.encoder import Encoder
from turnchain.prompt.request import Prompt
from turnchain.prompt.sandbox import check_length
from turnchain.prompt.template import Templates

if TYPE_CHECKING:
    from turnchain.engines.local.vision import Projector

# What a running reply is expected to need when deciding how many requests fit; the pool grows if it needs more.
_EXPECTED_REPLY = 512


class LocalEngine:
    def __init__(self, settings: LocalSettings) -> None:
        files = find(settings.model_path, settings.progress)
        projector = locate(settings.mmproj_path, settings.progress) if settings.mmproj_path else files.projector
        adapter = locate(settings.lora_path, settings.progress) if settings.lora_path else None
        self._name, self._path = files.name, files.model
        self._paths = [path for path in (files.model, projector, adapter) if path]
        self._edition = edition(self._path)
        self.vocabulary = vocabulary = shared(Vocabulary, self._path)
        source = settings.chat_template or vocabulary.metadata("tokenizer.chat_template")
        if not source:
            raise TemplateError(
                f"{self._name} has no chat template. Use the model's instruct version, or pass its Jinja "
                "template as chat_template= (see chat_template in the maker's tokenizer_config.json)."
            )
        tool_source = None if settings.chat_template else vocabulary.metadata("tokenizer.chat_template.tool_use")
        ends = {"bos": vocabulary.text(vocabulary.bos), "eos": vocabulary.text(vocabulary.eos)}
        self.templates = templates = Templates(source, tool_source, **ends)
        self._encoder = Encoder(vocabulary, templates)
        self._control = frozenset(vocabulary.control.values())
        self._sizes, projector_bytes = shared(Sizes, self._path), projector.stat().st_size if projector else 0
        self._window, layers = self._sizes.fitted(settings, vocabulary.trained_length, projector_bytes)
        self._settings = replace(
            settings, model_path=self._path, mmproj_path=projector, lora_path=adapter, n_gpu_layers=layers
        )
        self._facts = Facts(
            context_limit=self._window,
            sampling=vocabulary.recommended_sampling,
            vision=projector is not None,
            thinks=templates.default.thinks,
            native_tools=templates.for_tools.native_tools,
        )
        self._grammars = grammars = Grammars(vocabulary, templates.reply_markup, self._encoder)
        self._piece = lru_cache(None)(lambda token: b"" if token in grammars.silent else vocabulary.piece(token))
        self._lock, self._closed = threading.Lock(), False
        self._scheduler: Scheduler | None = None
        self._for_replays: dict[str, LocalEngine] = {}

    def facts(self) -> Facts:
        return self._facts

    def identity(self) -> dict[str, str | None]:
        return self._identity

    @cached_property
    def _identity(self) -> dict[str, str | None]:
        settings = self._decided
        self._fingerprints = [shared(Fingerprint, path) for path in self._paths]
        self._check_file()
        numerics = ["n_gpu_layers", "flash_attn", "rope_freq_base", "rope_freq_scale", "split_mode", "tensor_split"]
        runtime = [
            llama.llama_print_system_info().decode(),
            chunks.RULES_VERSION,
            *(getattr(settings, n) for n in numerics),
        ]
        return {
            "engine": "local",
            "name": self._name,
            "fingerprint": "+".join(fingerprint.text for fingerprint in self._fingerprints),
            "template_sha256": digest(self.templates.default.source),
            "runtime": f"llama-cpp-python {llama.__version__} {digest(runtime)[:12]}{kernels.record(settings)}",
        }

    @cached_property
    def _decided(self) -> LocalSettings:
        return kernels.with_kernels(self._settings, self._weights, self._window)

    def for_replay(self, runtime: str) -> LocalEngine:
        settings = kernels.as_recorded(self._decided, runtime, self._weights)
        if settings == self._decided:
            return self
        with self._lock:
            if self._closed:
                raise ModelClosedError("The model is closed. Make a new one.")
            if (name := kernels.record(settings)) not in self._for_replays:
                self._for_replays[name] = LocalEngine(
                    replace(settings, n_ctx=self._window, cache_dir=None, prepare=False)
                )
            return self._for_replays[name]

    def tokenize(self, text: str) -> list[int]:
        check_length(len(text))
        return self._encoder.encode_reply(text, ())

    def render(self, prompt: Prompt) -> str:
        template = self.templates.choose(prompt)
        return template.readable(template.render(prompt, self._encoder.escape))

    def count(self, prompt: Prompt) -> int:
        return sum(part.cells if isinstance(part, Picture) else len(part) for part in self.encode(prompt)[1])

    def encode(self, prompt: Prompt) -> tuple[str, list[array[int] | Picture]]:
        """The rendered prompt, and its runs of tokens and images."""
        rendered = self.templates.choose(prompt).render(prompt, self._encoder.escape)
        first, *rest = self._encoder.encode(rendered)
        if len(rest) != len(prompt.images):
            raise TemplateError(
                "The chat template does not show each message exactly once, so images cannot be placed."
            )
        parts: list[array[int] | Picture] = [first]
        for image, tokens in zip(prompt.images, rest, strict=True):
            for part in (*self._projector.parts(image), tokens):
                if isinstance(part, Picture) or isinstance(parts[-1], Picture):
                    parts.append(part)
                else:
                    parts[-1] = parts[-1] + part
        return rendered, parts

    def _split(self, parts: list[array[int] | Picture]) -> list[Chunk]:
        short = self._decided.flash_attn is False or not self._settings.exact
        return chunks.split(parts, self._control, lambda token: self._piece(token).endswith(b"\n"), short=short)

    def _sequence(self, split: list[Chunk], settled: list[Chunk], **details: Any) -> KVSequence:
        """`settled` is the start of `split` that the conversation's next prompt is likely to share."""
        if not self._settings.exact:
            split = chunks.by_token(split)
        settled_cells = settled[-1].cells if settled else 0
        return KVSequence(split, settled=bisect_right(split, settled_cells, key=attrgetter("cells")), **details)

    def submit(self, task: Task, listener: Listener) -> Callable[[], None]:
        prompt, sampling = task.prompt, task.sampling
        rendered, parts = self.encode(prompt)
        if isinstance(ending := parts[-1], Picture) or not ending:
            raise TemplateError("The chat template ends the prompt with no text, so the model has nothing to continue.")
        max_tokens = sampling["max_tokens"] or self._window
        prompt_sha256 = hashlib.sha256(
            b"".join(p.sha256.encode() if isinstance(p, Picture) else p for p in parts)
        ).hexdigest()
        template = self.templates.choose(prompt)
        split, reserve = self._split(parts), min(max_tokens, _EXPECTED_REPLY)
        job = Job(
            sequence=self._sequence(
                split, split[:-1], reserve=reserve, conversation=task.conversation, must_be_exact=task.alone
            ),
            sampler=Sampler(sampling, self.vocabulary, ending),
            constraint=self._grammars.constraint(template.grammar(prompt, rendered)),
            guesser=Guesser(p for p in parts if isinstance(p, array)) if self._settings.speculate else None,
            reader=template.reader(prompt, rendered, id_seed=task.id_seed, stop=sampling["stop"] or ()),
            piece=self._piece,
            endings=self.vocabulary.endings,
            max_tokens=max_tokens,
            logprobs=sampling["logprobs"],
            prompt_sha256=prompt_sha256,
            listener=listener,
            track_reading=partial(Tracker, self._settings.progress, "read", "the prompt"),
        )
        self._started().submit(job)
        return lambda: setattr(job, "cancelled", True)

    def prepare(self, likely: Callable[[], Iterable[Prompt]], conversation: str = "") -> None:
        def openings() -> Iterable[KVSequence]:
            for prompt in likely():
                # The last chunk holds a stand-in for the next question.
                opening = self._split(self.encode(prompt)[1])[:-1]
                if opening and opening[-1].cells < self._window:
                    yield self._sequence(opening, opening, conversation=conversation)

        if self._settings.prepare and self._scheduler:
            self._scheduler.prepare(openings)

    def turns_ahead(self) -> int:
        scheduler = self._scheduler
        return scheduler.pace.turns_ahead(self._window) if scheduler else 0

    @cached_property
    def _projector(self) -> Projector:
        if self._settings.mmproj_path is None:
            raise ImageError("This model cannot see images. Load a vision model, with its projector as mmproj_path=.")
        from turnchain.engines.local.vision import Projector

        options = (
            self._weights,
            thread_count(self._settings),
            self._settings.n_gpu_layers != 0,
        )
        return shared(Projector, Path(self._settings.mmproj_path), *options)

    @cached_property
    def _weights(self) -> Weights:
        # llama.cpp picks LongRoPE's factors by the size of the KV cache, which grows with the number of callers. The
        # window must decide, so for a short one the original length is put out of the cache's reach.
        is_short = self._window <= (self.vocabulary.original_length or 0)
        keeps_short_factors = is_short and has_tensor(self._path, "rope_factors_long.weight")
        overrides = ((self.vocabulary.original_length_key, 2**31 - 1),) if keeps_short_factors else ()
        weights = Weights.load(self._path, self._settings, overrides)
        self._check_file()
        return weights

    def _check_file(self) -> None:
        """The vocabulary, the fingerprint and the weights are read at different times, and must be of one model."""
        if edition(self._path) != self._edition:
            raise ModelLoadError(f"{self._path} was replaced after this Model had begun to read it. Make a new Model.")

    def _started(self) -> Scheduler:
        with self._lock:
            if self._closed:
                raise ModelClosedError("The model is closed. Make a new one.")
            if self._scheduler is None:
                settings, stop, weights = self._decided, Interrupt(), self._weights
                name = digest([self._identity["fingerprint"], self._identity["runtime"]])[:32]
                disk = Disk(settings.cache_dir, name, settings.cache_dir_bytes) if settings.cache_dir else None
                cache = Cache(settings.cache_bytes, disk, rewinds=weights.rewinds)
                self._scheduler = Scheduler(Pool(weights, settings, self._window, cache, stop), stop, settings.parallel)
            elif not self._scheduler.is_alive:
                raise EngineError("A model in use cannot cross a fork. Use the 'spawn' start method, or a new Model.")
            return self._scheduler

    def close(self, *, wait: bool) -> None:
        with self._lock:
            scheduler, self._scheduler, self._closed = self._scheduler, None, True
        if scheduler:
            scheduler.close(wait=wait)
        while self._for_replays:
            self._for_replays.popitem()[1].close(wait=wait)
        for loaded in ("_projector", "_weights"):
            vars(self).pop(loaded, None)
