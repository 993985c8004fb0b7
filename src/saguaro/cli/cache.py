"""saguaro cache"""

import time
from pathlib import Path
from typing import Annotated

import typer

from saguaro.cli import output
from saguaro.errors import OptionError
from saguaro.storage import all_entries, cache_folder

cache = typer.Typer(help="List or clear what is kept on disk to make later starts faster.", rich_markup_mode=None)


@cache.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_entries()


@cache.command("list")
def list_entries() -> None:
    """Show each model in the cache, the most recently used first."""
    from saguaro.checkpoints import weight_cache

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
    """Remove one model's converted weights, or all that the cache holds. It is made again when needed."""
    from saguaro.checkpoints import weight_cache

    if model is None:
        paths = all_entries()
    else:
        paths = [entry.path for entry in weight_cache.contents() if entry.model == model]
        if not paths:
            raise OptionError(f"{model!r} is not in the cache; saguaro cache list shows what is")
    freed_bytes = sum(map(_remove, paths))
    output.show(f"Freed {freed_bytes / 1e9:.2f} GB.\n")


def _remove(path: Path) -> int:
    """Returns the bytes that this frees."""
    try:
        size_bytes = path.stat().st_size
        path.unlink()
    except FileNotFoundError:  # another process was quicker
        return 0
    except OSError as error:
        raise OptionError(f"cannot remove {path}: {error.strerror}") from None
    return size_bytes
