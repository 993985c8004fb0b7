"""The entry point. Commands import what is heavy only when they run, so that --help is instant."""

import io
import logging
import sys

import typer

from saguaro.cli.bench import bench
from saguaro.cli.cache import cache
from saguaro.cli.chat import chat
from saguaro.cli.generate import generate
from saguaro.cli.plan import plan
from saguaro.cli.serve import serve
from saguaro.cli.speculator import speculator
from saguaro.errors import SaguaroError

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


def main() -> None:
    logger = logging.getLogger("saguaro")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal cannot show
    try:
        app(prog_name="saguaro")
    except SaguaroError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1)
