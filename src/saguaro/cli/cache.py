"""saguaro cache"""

import time
from typing import Annotated

import typer

from saguaro.cli import output
from saguaro.errors import OptionError

cache = typer.Typer(help="List or clear the converted weights that are kept on disk.", rich_markup_mode=None)


@cache.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_entries()


@cache.command("list")
def list_entries() -> None:
    """Show each model in the cache, the most recently used first."""
    from saguaro.models import weight_cache
    from saguaro.storage import cache_folder

    entries = weight_cache.contents()
    limit_gb = weight_cache.limit_bytes() / 1e9
    for entry in reversed(entries):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        name = entry.model if entry.model.isprintable() else repr(entry.model)
        output.show(f"{entry.size_bytes / 1e9:8.2f} GB  {used}  {name}  {entry.precision}".rstrip() + "\n")
    total_gb = sum(entry.size_bytes for entry in entries) / 1e9
    output.show(f"{total_gb:8.2f} GB  in {cache_folder('weights')}, of at most {limit_gb:g} GB\n")


@cache.command()
def clear(model: Annotated[str | None, typer.Argument(help="As the list shows it. By default, all.")] = None) -> None:
    """Remove models from the cache. They are converted again when they are next used."""
    from saguaro.models import weight_cache

    entries = [entry for entry in weight_cache.contents() if model in (None, entry.model)]
    if model is not None and not entries:
        raise OptionError(f"{model!r} is not in the cache; saguaro cache list shows what is")
    for entry in entries:
        try:
            entry.remove()
        except OSError as error:
            raise OptionError(f"cannot remove {entry.path}: {error.strerror}") from None
    output.show(f"Freed {sum(entry.size_bytes for entry in entries) / 1e9:.2f} GB.\n")
