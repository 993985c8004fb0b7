"""saguaro chat"""

import contextlib
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from saguaro.cli import output
from saguaro.cli.flags import SAMPLING, Model, with_flags
from saguaro.config import Settings
from saguaro.errors import PromptError
from saguaro.request import SamplingParams

if TYPE_CHECKING:
    from saguaro.llm import LLM


@with_flags(sampling=[name for name in SAMPLING if name not in ("n", "logprobs")])
def chat(
    model: Model,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
) -> None:
    """Talk with a model. /clear starts over, Ctrl-C cuts an answer short, and /exit or Ctrl-D leaves."""
    Settings(model, **settings), SamplingParams(**sampling)  # bad values fail before anything loads
    from saguaro.llm import LLM

    with LLM(model, **settings) as llm:
        if not llm.get_tokenizer().chat_template:
            raise PromptError(f"{model} has no chat template; use saguaro generate")
        params = replace(llm.get_default_sampling_params(), **sampling)
        opening = [{"role": "system", "content": system}] if system else []
        history = opening
        while (line := _ask()) != "/exit":
            if line == "/clear":
                history = opening
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    history = [*asked, {"role": "assistant", "content": _answer(llm, asked, params)}]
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


def _answer(llm: "LLM", messages: list[dict[str, str]], params: SamplingParams) -> str:
    stream = llm.stream(messages, params)
    with contextlib.closing(stream), contextlib.suppress(KeyboardInterrupt):
        for piece in stream:
            output.show(piece)
    output.show("\n")
    output.check(stream.result)
    output.report(stream.result.stats)
    return stream.result.outputs[0].text
