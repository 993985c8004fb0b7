"""Language-model inference by speculative speculative decoding."""

from typing import TYPE_CHECKING, Any

from saguaro.errors import SaguaroError
from saguaro.request import SamplingParams

if TYPE_CHECKING:
    from saguaro.llm import LLM

__all__ = ["LLM", "SaguaroError", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # LLM brings in the whole engine, which `saguaro --help` should not wait for.
    if name == "LLM":
        from saguaro.llm import LLM

        return LLM
    raise AttributeError(f"module 'saguaro' has no attribute {name!r}")
