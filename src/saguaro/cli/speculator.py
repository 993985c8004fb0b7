"""saguaro speculator"""

from typing import Annotated, Any

import typer

from saguaro.cli.flags import with_flags
from saguaro.config import Settings, check_address
from saguaro.errors import OptionError
from saguaro.extras import require

_FLAGS = (
    "draft_quantization",
    "device",
    "threads",
    "cache_budget",
    "fan_out",
    "backup",
    "interrupt_drafting",
    "revision",
    "hf_token",
)
_MEMORY_FLAGS = ("dtype", "gpu_memory_utilization", "kv_cache_tokens", "max_num_seqs", "enable_prefix_caching")


@with_flags(settings=_FLAGS + _MEMORY_FLAGS)
def speculator(
    draft: Annotated[str, typer.Argument(metavar="DRAFT", help="A small model, a head, mtp, ngram, or module:Class.")],
    settings: dict[str, Any],
    listen: Annotated[
        str, typer.Option(help="Off loopback, both hosts need the same SAGUARO_SPECULATOR_SECRET.")
    ] = "tcp://127.0.0.1:7461",
    target: Annotated[
        str | None, typer.Option(help="For a head or mtp: the engine's model, whose embedding it needs.")
    ] = None,
) -> None:
    """Draft for an engine on another host, which names this one with --speculator."""
    try:
        address = check_address(listen)
    except ValueError as error:
        raise OptionError(f"--listen must be {error}, not {listen!r}") from None
    checked = Settings(draft, **settings)
    require("remote", "saguaro speculator")
    from saguaro.launch.speculator_service import run_service

    run_service(checked, address, target)
