"""The first step of a start: from the names in the settings to checkpoints. It reads configs, and loads no weights.

They are fetched later, by `Resolved.download`. The exception is the draft that draft="auto" picks, since
n-grams take its place if it cannot be had.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.heads.opening import has_mtp_head
from saguaro.config import Settings
from saguaro.errors import ModelError, OptionError
from saguaro.launch import drafting, speculators
from saguaro.launch.models import (
    Model,
    ModelCache,
    aux_layers_of,
    draft_model,
    foreign_vocabulary,
    load_tokenizer,
    open_draft,
    open_target,
    target_model,
)
from saguaro.models.aux_states import NO_AUX_LAYERS, AuxLayers
from saguaro.models.split import UNSPLIT, Split
from saguaro.text.tokenizer import Tokenizer
from saguaro.text.vocabulary import Vocabulary
from saguaro.transport.remote import RemoteSpeculator

logger = logging.getLogger(__name__)

# A draft that is nearer to the target's size than this cannot pay for itself.
MIN_RATIO = 2.5
SPLIT_SEQUENCES = 4

_Result = TypeVar("_Result")

# Ctrl-C can strike the main thread while it holds one of Python's own locks, such as that of `logging`. A thread that
# needs the lock then never ends, so it is waited for only this long. An executor would wait for ever.
PATIENCE_S = 5.0


@dataclass(frozen=True)
class Resolved:
    """What is to run, before it is known where."""

    settings: Settings  # in which draft="auto", or none in mode auto, has become a name
    model_cache: ModelCache
    target: Checkpoint
    tokenizer: Future[Tokenizer]  # Its imports take a second, so it is read while the weights load.
    draft: Checkpoint | None = None  # only where the draft is a model on this host
    remote: RemoteSpeculator | None = None  # the connection to a speculator on another host
    aux_layers: AuxLayers = NO_AUX_LAYERS  # the target's hidden states that the drafter needs
    foreign: Vocabulary | None = None  # the target's vocabulary, where the draft has another
    asked_draft: str | None = None  # as the user gave it

    @property
    def draft_source(self) -> str:
        """A name by which another process finds the draft, with no network."""
        if self.draft is not None and self.settings.draft != "mtp":
            return str(self.draft.location)
        return self.settings.draft or ""

    def for_split(self, split: Split) -> "Resolved":
        """A split model runs few sequences by default, since their states and branches crowd out its layers."""
        if not split or self.settings.max_num_seqs:
            return self
        return replace(self, settings=replace(self.settings, max_num_seqs=SPLIT_SEQUENCES))

    def target_on(self, device: str, split: Split = UNSPLIT) -> Model:
        model = target_model(self.settings, self.target, device, self.model_cache)
        return replace(model, aux_layers=self.aux_layers, split=split)

    def draft_on(self, device: str) -> Model | None:
        return draft_model(self.settings, self.draft, device) if self.draft else None

    def download(self) -> None:
        """Fetches the weights that are not here yet. A model whose tokenizer cannot be read gets no download."""
        for checkpoint in filter(None, (self.target, self.draft)):
            checkpoint.fetch(before_download=self.tokenizer.result)


@contextmanager
def resolve(settings: Settings, model_cache: ModelCache) -> Iterator[Resolved]:
    """Leaving the context hangs up on a speculator on another host."""
    asked_draft = settings.draft
    if settings.mode == "auto" and not (settings.draft or settings.speculator):
        settings = replace(settings, draft="ngram")
    drafting.check_plugins(settings)
    target = open_target(settings)
    with ExitStack() as stack:
        tokenizer = stack.enter_context(in_background(partial(_tokenizer, target, settings.chat_template)))
        resolved = Resolved(settings, model_cache, target, tokenizer, asked_draft=asked_draft)
        if settings.mode == "ar":
            yield resolved
        elif settings.speculator:
            # Only that host knows which states its draft needs.
            remote = stack.enter_context(speculators.distant_speculator(settings, target))
            yield replace(resolved, remote=remote, aux_layers=remote.aux_layers)
        else:
            yield with_local_draft(resolved)


def with_local_draft(resolved: Resolved) -> Resolved:
    settings = resolved.settings
    if settings.draft == "auto":
        settings = replace(settings, draft=sibling_of(resolved.target, settings))
    if not (settings.draft and drafting.is_model(settings.draft)):
        return replace(resolved, settings=settings)
    draft = open_draft(settings, settings.draft)
    aux_layers = aux_layers_of(draft)
    if aux_layers.reads_cache:
        _check_sharing_cache(settings, draft)
    foreign = foreign_vocabulary(resolved.target, draft)
    if foreign is not None:
        logger.info("The tokenizer of %s differs from the target's, so text is carried between the two.", draft.name)
    return replace(resolved, settings=settings, draft=draft, aux_layers=aux_layers, foreign=foreign)


def _check_sharing_cache(settings: Settings, draft: Checkpoint) -> None:
    reason = f"{draft.name} reads the target's cache"
    if settings.mode == "ssd":
        raise OptionError(f"{reason}, so it cannot draft ahead; use mode 'sd' or 'auto'")
    if (
        settings.tensor_parallel_size > 1
        or settings.asks_for_split
        or settings.draft_device not in (None, settings.device)
    ):
        options = "draft_device, tensor_parallel_size, n_gpu_layers and n_cpu_moe"
        raise OptionError(f"{reason}, so the two need one device; leave out {options}")


def _tokenizer(target: Checkpoint, template: str | None) -> Tokenizer:
    tokenizer = load_tokenizer(target)
    if template is not None:
        tokenizer.use_template(template)
    elif not tokenizer.has_chat_template and target.location.is_file():
        # Ollama keeps the template of some chat models apart from their file.
        logger.warning("%s has no chat template, so it only continues text; chat_template gives it one.", target.name)
    return tokenizer


def sibling_of(target: Checkpoint, settings: Settings) -> str:
    """For draft="auto": the target's MTP head, or the small model of its family and vocabulary, or else ngram."""
    if settings.load_format != "dummy" and has_mtp_head(target):
        logger.info("The draft is the model's own MTP head.")
        return "mtp"
    name, parameters = target.family.siblings.get(target.architecture.vocab, ("", 0))
    try:
        if not name:
            raise ModelError("no small sibling of this model is known")
        if target.architecture.active_parameters < MIN_RATIO * parameters:
            raise ModelError(f"{name} is not small enough beside this model")
        draft = open_draft(settings, name)
        draft.fetch(before_download=lambda: logger.info("Fetching the draft %s.", name))
    except ModelError as error:
        logger.info("The draft is ngram, since %s.", error)
        return "ngram"
    logger.info("The draft is %s.", name)
    return name


@contextmanager
def in_background(call: Callable[[], _Result]) -> Iterator[Future[_Result]]:
    """Runs one slow call of a start in a thread, beside the rest."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # whoever asks for the result gets it
            future.set_exception(error)

    thread = threading.Thread(target=run, name="background", daemon=True)
    thread.start()
    try:
        yield future
    finally:
        thread.join(PATIENCE_S)
