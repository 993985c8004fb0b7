"""saguaro generate"""

from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from saguaro.chat.images import checked_part
from saguaro.cli import output, strict_json
from saguaro.cli.batch.job import Flags, Job, check_roles, jobs_of
from saguaro.cli.batch.provenance import weights_name
from saguaro.cli.batch.result_file import ResultFile
from saguaro.cli.batch.running import InOrder, JobResult, run_jobs
from saguaro.cli.flags import SAMPLING, Model, TemplateVariables, with_flags
from saguaro.cli.prompt_input import file_rows, single_row
from saguaro.config import Settings
from saguaro.errors import OptionError, PromptError
from saguaro.launch.rank_info import RankInfo
from saguaro.progress import progress
from saguaro.prompt_files.rows import Row
from saguaro.prompt_files.table_rows import folded
from saguaro.request import SamplingParams
from saguaro.writing import check_distinct

if TYPE_CHECKING:
    from saguaro.launch.assembly import Assembly


@with_flags(sampling=SAMPLING)
def generate(
    model: Model,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Piped text is put before it; - reads standard input.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A file of prompts: JSON Lines, CSV, OpenAI's batch format, or one a line.")
    ] = None,
    to: Annotated[
        Path | None, typer.Option("--output", help="Keep results here as JSON Lines; a second run goes on.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message, for each prompt that has none.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="A picture that goes before the PROMPT.")] = None,
    prompt_field: Annotated[str, typer.Option(help="The column or key of --prompts that holds the prompt.")] = "prompt",
    data_field: Annotated[
        list[str] | None, typer.Option(help="A column or key to carry to the results, though named like a setting.")
    ] = None,
    setting_field: Annotated[
        list[str] | None, typer.Option(help="A column that is a setting, and wins over the flag of its name.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="Of --prompts or piped text, such as cp1252.")] = "utf-8",
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    chat_template_kwargs: TemplateVariables = None,
) -> None:
    """Answer a prompt, or a file of them. The exit status is 1 if any failed."""
    checked = Settings(model, **settings)
    SamplingParams(**sampling)  # a bad value fails here, before anything loads
    if raw and (system or chat_template_kwargs):
        flag = "--system" if system else "--chat-template-kwargs"
        raise OptionError(f"{flag} needs the chat template, which --raw leaves out")
    if prompts is not None and prompt is not None:
        raise OptionError("give either a PROMPT or --prompts, not both")
    if image and (raw or prompts):
        raise OptionError("--image goes with one PROMPT and the chat template; in a file, images are parts of messages")
    folder = prompts.parent if prompts else Path()
    flags = Flags(checked, sampling, raw, system or None, chat_template_kwargs, _names(data_field), folder)
    if RankInfo.of(checked).rank > 0:  # it only follows the first rank, whose input and output it must leave alone
        _start_engine(flags)
    destination = {"--output": to} if to else {"standard output": Path("/dev/stdout")}
    check_distinct({"--prompts": prompts, **destination, "--trace": checked.trace})
    if prompts is None:
        rows = [single_row(prompt, encoding)]
        if image:
            content = [*map(checked_part, image), {"type": "text", "text": rows[0].prompt()}]
            rows = [Row("", {"messages": [{"role": "user", "content": content}]})]
    else:
        rows = file_rows(prompts, encoding, prompt_field, flags.data_fields)
    jobs = jobs_of(rows, flags)
    check_roles(jobs, _names(setting_field))
    if to is not None:
        failures = _answer_into_file(jobs, to)
    else:
        failures = _answer_on_stdout(jobs, as_json or any(job.is_openai for job in jobs))
    if failures:
        if len(jobs) > 1:
            output.note(f"{failures} of {len(jobs)} prompts failed.")
        raise typer.Exit(1)


def _names(given: list[str] | None) -> frozenset[str]:
    """Of fields, spelt as a table's reader spells them."""
    return frozenset(map(folded, given or []))


def _start_engine(flags: Flags) -> "Assembly":
    from saguaro.launch.assembly import assemble

    return assemble(flags.settings, on_loss=output.die)


def _answer_into_file(jobs: list[Job], path: Path) -> int:
    """Returns how many failed."""
    flags = jobs[0].flags
    weights = cache(partial(weights_name, flags.settings))
    with ResultFile(path, jobs, weights) as file, ExitStack() as stack:
        stack.callback(_summarize, file, len(jobs))
        missing = file.missing
        if not missing:
            return 0
        parts = stack.enter_context(_start_engine(flags))
        weights()  # the name is worked out now, while the files are still those that were loaded
        advance = stack.enter_context(progress("Generating", len(missing)))

        def store(result: JobResult) -> None:
            if result.error:
                output.complain(result.error)
            file.add(result)
            advance(1)

        run_jobs(parts, missing, store)
        return len(file.missing)


def _summarize(file: ResultFile, total: int) -> None:
    missing = len(file.missing)
    rest = " The same command does the rest." if missing else ""
    output.note(f"{file.path} has {total - missing} of {total} results, {file.added} of them new.{rest}")
    if file.cut:
        output.note(f"{_cut_short(file.cut, total)} A run with a higher --max-tokens redoes only those.")


def _cut_short(cut: int, total: int) -> str:
    answers = "The answer was" if total == 1 else f"{cut} of {total} answers were"
    return f"{answers} cut short by max_tokens or the end of the context."


def _answer_on_stdout(jobs: list[Job], as_json: bool) -> int:
    """Prints the answers in the order of the prompts. Returns how many failed."""
    first = jobs[0]
    in_order = InOrder(_show_json if as_json else _show_texts)
    failed = set()
    cut = set()

    def show(result: JobResult) -> None:
        if result.error:
            output.complain(result.error)
            failed.add(result.job)
        if result.is_cut:
            cut.add(result.job)
        in_order.add(result)

    with _start_engine(first.flags) as parts:
        samples = first.given.get("n") or first.flags.sampling.get("n", 1)
        if len(jobs) == 1 and samples == 1 and not as_json:
            return _stream(parts, first)
        try:
            run_jobs(parts, jobs, show)
        except KeyboardInterrupt:
            in_order.flush()
            raise
    if cut:
        output.note(_cut_short(len(cut), len(jobs)))
    return len(failed)


def _stream(parts: "Assembly", job: Job) -> int:
    """Prints one answer as it comes. Returns 1 if it failed."""
    from saguaro.cli.batch.preparation import prepare

    try:
        prepared = prepare(job, parts.input_processor)
    except (PromptError, OptionError) as error:
        result = JobResult.failure(job, "invalid_request", str(error))
    else:
        [request] = prepared.requests
        for piece in parts.driver.pieces(request):
            output.show(piece)
        output.show("\n")
        output.report(request.stats)
        result = JobResult.of(prepared)
    if result.error:
        output.complain(result.error)
    if result.is_cut:
        output.note(_cut_short(1, 1))
    return 1 if result.error else 0


def _show_json(result: JobResult) -> None:
    output.show(strict_json.dumps({"index": result.job.index, **result.fields}, ensure_ascii=True) + "\n")


def _show_texts(result: JobResult) -> None:
    title = f"--- prompt {result.job.index + 1}"
    if name := result.job.carried.get("id"):
        title += f" ({name})"
    for number, text in enumerate(result.texts, 1):
        sample = f", sample {number}" if len(result.texts) > 1 else ""
        output.show(f"{title}{sample}\n{text}\n")
