"""The entry point. Commands import what is heavy only when they run, so that --help is instant."""

import io
import sys
from typing import Annotated, Protocol, TextIO, runtime_checkable

import typer

from saguaro.cli import output
from saguaro.cli.bench import bench
from saguaro.cli.cache import cache
from saguaro.cli.chat import chat
from saguaro.cli.generate import generate
from saguaro.cli.interrupts import repeating_lost_interrupts
from saguaro.cli.plan import plan
from saguaro.cli.serve import serve
from saguaro.cli.speculator import speculator
from saguaro.cli.streams import guarded_streams
from saguaro.errors import SaguaroError
from saguaro.storage import make_private
from saguaro.terminal import log_to_standard_error

app = typer.Typer(
    help="Language-model inference by speculative speculative decoding: the same text, sooner.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (generate, chat, serve, speculator, bench, plan):
    app.command()(command)
app.add_typer(cache, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        output.show(f"saguaro {version('saguaro-engine')}\n")
        raise typer.Exit


@app.callback()
def _common_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    make_private()


@runtime_checkable
class _UsageError(Protocol):
    """Click's error. Its class is in one package or another, by Typer's version."""

    exit_code: int

    def show(self, file: TextIO) -> None: ...


def main() -> None:
    with guarded_streams(), repeating_lost_interrupts():
        log_to_standard_error()
        try:
            sys.exit(app(prog_name="saguaro", standalone_mode=False) or 0)
        except SaguaroError as error:
            output.complain(error)
            sys.exit(1)
        except Exception as error:
            if not isinstance(error, _UsageError):
                raise
            # It may quote an argument, which Click would print with its control codes.
            usage = io.StringIO()
            error.show(usage)
            output.note(usage.getvalue().removesuffix("\n"))
            sys.exit(error.exit_code)
