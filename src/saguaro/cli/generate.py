"""saguaro generate"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from saguaro.cli import output
from saguaro.cli.flags import SAMPLING, Model, TemplateVariables, with_flags
from saguaro.config import Settings
from saguaro.errors import OptionError, PromptError
from saguaro.request import SamplingParams
from saguaro.results import RequestOutput
from saguaro.text.prompt_file import Prompt, decode_text, parse_prompts, read_prompts


@with_flags(sampling=SAMPLING)
def generate(
    model: Model,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="Absent or - reads standard input.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="A file of prompts: JSON Lines, or one on each line.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    chat_template_kwargs: TemplateVariables = None,
) -> None:
    """Answer a prompt, or a file of them."""
    checked, _ = Settings(model, **settings), SamplingParams(**sampling)
    texts = _gather(prompt, prompts)
    from saguaro.launch.assembly import assemble

    with assemble(checked, on_loss=output.die) as parts:
        params = replace(parts.intake.defaults, **sampling)
        turns = [parts.intake.as_user_turn(text, raw, chat_template_kwargs) for text in texts]
        requests = parts.intake.requests(turns, [params] * len(turns))
        if len(requests) == params.n == 1 and not as_json:
            for piece in parts.driver.pieces(requests[0]):
                output.show(piece)
            output.show("\n")
            output.report(requests[0].result().stats)
        else:
            shown = 0
            for _request in parts.driver.finished(requests):
                while shown < len(requests) and requests[shown].is_finished:
                    _show(shown, requests[shown].result(), as_json)
                    shown += 1
        for request in requests:
            output.check(request.result())


def _gather(prompt: str | None, file: Path | None) -> list[Prompt]:
    if file is not None:
        if prompt is not None:
            raise OptionError("give either a PROMPT or --prompts, not both")
        return parse_prompts(sys.stdin.buffer.read(), "standard input") if str(file) == "-" else read_prompts(file)
    if prompt is None and sys.stdin.isatty():
        raise PromptError("no prompt: give one as an argument, on standard input, or with --prompts")
    if prompt is None or prompt == "-":
        text = decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    else:
        text = decode_text(os.fsencode(prompt), "the prompt")
    if not text.strip():
        raise PromptError("the prompt is empty")
    return [text]


def _show(index: int, result: RequestOutput, as_json: bool) -> None:
    if as_json:
        output.show(json.dumps({"index": index, **output.as_json(result)}) + "\n")
        return
    for sample in result.outputs:
        label = f", sample {sample.index + 1}" if len(result.outputs) > 1 else ""
        output.show(f"--- prompt {index + 1}{label}\n{sample.text}\n")
