"""draft="auto": the small model of the target's family, known by its vocabulary rather than by its name."""

import logging
from dataclasses import replace

from saguaro.config import Settings
from saguaro.errors import ModelError
from saguaro.launch.models import open_draft, open_target, paired_tokenizer

logger = logging.getLogger(__name__)

# By family and vocabulary size: the sibling, and its parameters.
SIBLINGS = {
    ("llama", 128256): ("meta-llama/Llama-3.2-1B-Instruct", 1.24e9),
    ("llama", 49152): ("HuggingFaceTB/SmolLM2-135M-Instruct", 0.135e9),
    **dict.fromkeys([("qwen2", 151936), ("qwen2", 152064)], ("Qwen/Qwen2.5-0.5B-Instruct", 0.49e9)),
    ("qwen3", 151936): ("Qwen/Qwen3-0.6B", 0.6e9),
}
# A draft that is nearer to the target's size than this cannot pay for itself.
LEAST_RATIO = 2.5


def with_sibling(settings: Settings) -> Settings:
    if settings.draft != "auto" or settings.mode == "ar" or settings.speculator:
        return settings
    target = open_target(settings)
    name, parameters = SIBLINGS.get((target.architecture.family, target.architecture.vocab), ("", 0))
    try:
        if not name:
            raise ModelError("no small sibling of this model is known")
        if target.architecture.parameters < LEAST_RATIO * parameters:
            raise ModelError(f"{name} is not small enough beside this model")
        draft = open_draft(settings, name)
        paired_tokenizer(target, draft)
        draft.fetch(before_download=lambda: logger.info("Fetching the draft %s.", name))
    except ModelError as error:
        logger.info("The draft is ngram, since %s.", error)
        return replace(settings, draft="ngram")
    logger.info("The draft is %s.", name)
    return replace(settings, draft=name)
