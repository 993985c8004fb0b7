"""draft="auto": the target's own MTP head, or else the small model of its family, known by its vocabulary."""

import logging

from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.heads.opening import has_mtp_head
from saguaro.config import Settings
from saguaro.errors import ModelError
from saguaro.launch.models import open_draft

logger = logging.getLogger(__name__)

# A draft that is nearer to the target's size than this cannot pay for itself.
MIN_RATIO = 2.5


def sibling_of(target: Checkpoint, settings: Settings) -> str:
    """The name of a draft. It is ngram where no model will do."""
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
