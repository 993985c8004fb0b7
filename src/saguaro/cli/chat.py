"""saguaro chat"""

import contextlib
import re
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from saguaro.cli import output
from saguaro.cli.flags import SAMPLING, Model, TemplateVariables, with_flags
from saguaro.config import Settings
from saguaro.errors import PromptError
from saguaro.request import SamplingParams

if TYPE_CHECKING:
    from saguaro.chat.blocks import Event
    from saguaro.chat.template import Chat
    from saguaro.launch.assembly import Assembly


@with_flags(sampling=[name for name in SAMPLING if name not in ("n", "logprobs", "prompt_logprobs")])
def chat(
    model: Model,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    chat_template_kwargs: TemplateVariables = None,
) -> None:
    """Talk with a model. /clear starts over, Ctrl-C cuts an answer short, and /exit or Ctrl-D leaves."""
    checked, _ = Settings(model, **settings), SamplingParams(**sampling)  # bad values fail before anything loads
    from saguaro.chat.template import Chat
    from saguaro.launch.assembly import assemble

    with assemble(checked, on_loss=output.die) as parts:
        if not parts.intake.tokenizer.has_chat_template:
            raise PromptError(f"{model} has no chat template; use saguaro generate")
        params = replace(parts.intake.defaults, **sampling)
        opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        history = opening
        while (line := _ask()) != "/exit":
            if line == "/clear":
                history = opening
            elif re.fullmatch(r"/[\w?]+", line):
                typer.echo("The commands are /clear and /exit.", err=True)
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    history = [*asked, _answer(parts, Chat(asked, chat_template_kwargs), params)]
                except PromptError as error:
                    typer.echo(f"Error: {error}. /clear starts a new conversation.", err=True)


def _ask() -> str:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() line editing)
    try:
        return input("> " if interactive else "").strip()
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        if not interactive:
            raise
        typer.echo("\nCtrl-D leaves.", err=True)
        return ""


def _answer(parts: "Assembly", chat: "Chat", params: SamplingParams) -> dict[str, Any]:
    """Shows the answer as it comes, with any reasoning dimmed on standard error. Returns the message."""
    from saguaro.chat.blocks import as_message
    from saguaro.chat.parser import ReplyParser

    request = parts.intake.request(chat, params)
    assert request.reading is not None
    parser = ReplyParser(request.reading)
    with contextlib.closing(parts.driver.pieces(request)) as pieces, contextlib.suppress(KeyboardInterrupt):
        for piece in pieces:
            _show(parser.feed(piece))
    _show(parser.feed("", last=True))
    output.show("\n")
    output.check(request.result())
    output.report(request.stats)
    return as_message(parser.blocks)


def _show(events: "list[Event]") -> None:
    for step, block, text in events:
        if block.kind == "reasoning":
            output.show_aside("\n\n" if step == "close" else text)
        elif block.kind == "call" and step == "open":
            output.show(f"{block.name} ")
        else:
            output.show(text)
