"""saguaro generate"""

import json
import os
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from saguaro.cli import output
from saguaro.cli.flags import SAMPLING, Model, TemplateVariables, with_flags
from saguaro.cli.result_file import ResultFile, job_name
from saguaro.config import Settings
from saguaro.errors import OptionError, PromptError
from saguaro.progress import progress
from saguaro.request import SamplingParams
from saguaro.results import RequestOutput
from saguaro.text.prompt_file import Prompt, decode_text, parse_prompts, read_prompts

if TYPE_CHECKING:
    from saguaro.engine.driver import Driver
    from saguaro.engine.intake import Request


@with_flags(sampling=SAMPLING)
def generate(
    model: Model,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="Absent or - reads standard input.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="A file of prompts: JSON Lines, or one on each line.")] = None,
    to: Annotated[
        Path | None, typer.Option("--output", help="Keep results here as JSON Lines; a second run goes on.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    chat_template_kwargs: TemplateVariables = None,
) -> None:
    """Answer a prompt, or a file of them."""
    checked, _ = Settings(model, **settings), SamplingParams(**sampling)
    texts = _gather(prompt, prompts)
    deciding = (
        model,
        checked.revision,
        checked.quantization,
        checked.chat_template,
        sampling,
        raw,
        chat_template_kwargs,
    )
    with ExitStack() as stack:
        file = stack.enter_context(ResultFile(to, [job_name(text, *deciding) for text in texts])) if to else None
        indices = file.missing if file else range(len(texts))
        if file:
            stack.callback(_summarize, file, len(texts))
        if not indices:
            return
        from saguaro.launch.assembly import assemble

        parts = stack.enter_context(assemble(checked, on_loss=output.die))
        params = replace(parts.intake.defaults, **sampling)
        turns = [parts.intake.as_user_turn(text, raw, chat_template_kwargs) for text in texts]
        every = parts.intake.requests(turns, [params] * len(turns))
        requests = {every[index]: index for index in indices}
        if file:
            with progress("Generating", len(requests)) as advance:
                _run(parts.driver, requests, partial(_store, file=file, advance=advance), in_order=False)
        elif len(requests) == params.n == 1 and not as_json:
            for piece in parts.driver.pieces(every[0]):
                output.show(piece)
            output.show("\n")
            output.report(every[0].result().stats)
        else:
            _run(parts.driver, requests, partial(_show, as_json=as_json), in_order=True)
        for request in requests:
            output.check(request.result())


def _run(
    driver: "Driver", requests: "dict[Request, int]", keep: Callable[[int, RequestOutput], None], in_order: bool
) -> None:
    """Passes on each result as soon as it may. Ctrl-C loses none that is finished."""
    unkept = OrderedDict(requests)
    try:
        with closing(driver.finished(list(requests))) as finished:
            for request in finished:
                while unkept and (due := next(iter(unkept)) if in_order else request) in unkept and due.is_finished:
                    keep(unkept[due], due.result())
                    del unkept[due]
    except KeyboardInterrupt:
        for request, index in unkept.items():
            if all(sequence.finish_reason not in (None, "abort") for sequence in request.sequences):
                keep(index, request.result())
        raise


def _summarize(file: ResultFile, total: int) -> None:
    rest = " The same command does the rest." * bool(file.missing)
    typer.echo(
        f"{file.path} has {total - len(file.missing)} of {total} results, {file.added} of them new.{rest}", err=True
    )


def _store(index: int, result: RequestOutput, file: ResultFile, advance: Callable[[int], None]) -> None:
    file.add(index, output.as_json(result))
    advance(1)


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
