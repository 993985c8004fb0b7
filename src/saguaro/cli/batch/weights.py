"""Names the weights that made a result."""

from saguaro.config import Settings


def weights_name(settings: Settings) -> str:
    """A digest of the model's files, then each setting that changes its numbers, as in "3f9a… quantization=int8"."""
    from saguaro.checkpoints.digest import content_digest
    from saguaro.launch.models import load_tokenizer, open_target

    checkpoint = open_target(settings)
    if settings.load_format == "dummy":
        words = ["dummy", "of", settings.model]
    else:
        checkpoint.fetch(before_download=lambda: load_tokenizer(checkpoint))
        words = [content_digest(checkpoint)]
    for name in ("quantization", "dtype", "kv_cache_dtype"):
        value = getattr(settings, name)
        if value not in (None, "none", "auto"):
            words.append(f"{name}={value}")
    return " ".join(words)
