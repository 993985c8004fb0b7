"""saguaro bench"""

import itertools
import json
import re
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from saguaro.cli import output
from saguaro.cli.flags import SETTINGS, Model, with_flags
from saguaro.config import Settings
from saguaro.errors import OptionError
from saguaro.json_types import Json, JsonObject
from saguaro.prompt_files.reader import read_prompts
from saguaro.prompt_files.rows import Prompt
from saguaro.request import SamplingParams
from saguaro.terminal import fit_for
from saguaro.writing import check_distinct

_OWN_PROMPTS = Path(__file__).parents[1] / "bench" / "prompts.jsonl"
_FORMAT_VERSION = 1
_PAPER = {
    "coupling": "rejection",
    "saguaro_c": 0.5,
    "fan_out": "geometric",
    "backup": "auto",
    "lookahead": 5,
    "cache_budget": 18,
    "interrupt_drafting": False,
    "draft_quantization": "none",
}


@with_flags(
    settings=[name for name in SETTINGS if name not in ("mode", "enable_prefix_caching", "trace")],
    sampling=["temperature", "seed", "top_k", "top_p", "min_p"],
)
def bench(
    model: Model,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    max_tokens: Annotated[int, typer.Option(min=2, help="Tokens to generate for each prompt.")] = 64,
    prompts: Annotated[list[Path] | None, typer.Option(help="Files of prompts, taken from in turn.")] = None,
    num_prompts: Annotated[int | None, typer.Option(min=1, help="Use only this many prompts.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Prompts sent at once.")] = 1,
    modes: Annotated[str | None, typer.Option(help="Modes to time; by default ar,sd,ssd.")] = None,
    variant: Annotated[list[str] | None, typer.Option(help="Also time these settings: mode=sd,lookahead=5.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help="Also time an OpenAI-compatible server: [NAME=]URL.")] = None,
    preset: Annotated[str | None, typer.Option(help="paper: the paper's settings, without our additions.")] = None,
    round_log: Annotated[
        Path | None,
        typer.Option(help="Write every round to this file, new or an earlier log. Unless given, K is then 3 and B 8."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Time nothing, and print the GPU's self-check.")] = False,
) -> None:
    """Time the modes, interleaved on the same prompts. Greedy by default. The exit status is 1 if any failed."""
    if check:
        from saguaro.bench import self_check

        has_passed = self_check.check(Settings(model, **settings), lambda line: output.show(line + "\n"))
        raise typer.Exit(0 if has_passed else 1)
    if preset not in (None, "paper"):
        raise OptionError(f"the only preset is paper, not {preset!r}")
    if preset:
        settings = _PAPER | settings
        round_log = round_log or Path("rounds.jsonl")
    if round_log:  # what `plan` learns from a log holds for one K and one B
        settings = {"lookahead": 3, "cache_budget": 8} | settings
    checked = Settings(model, **settings)
    params = SamplingParams(**{"temperature": 0, "seed": 0, **sampling}, max_tokens=max_tokens, min_tokens=max_tokens)
    chosen = (modes or _default_modes(checked)).replace(" ", "").split(",")
    variants = {text: _changes(text) for text in variant or []}
    # Every contestant's settings are checked before anything loads.
    for changes in (*({"mode": mode} for mode in chosen), *variants.values()):
        Settings(model, **settings | changes)
    texts = _texts(prompts or [_OWN_PROMPTS])[:num_prompts]
    check_distinct({"standard output": "/dev/stdout", "--round-log": round_log})

    from saguaro.bench import race, report
    from saguaro.bench.round_log import open_round_log

    with ExitStack() as stack:
        journal = stack.enter_context(closing(open_round_log(round_log))) if round_log else None
        lineup = race.line_up(checked, chosen, variants, dict(map(_named, peer or [])), stack)
        turns = [lineup.first.parts.input_processor.as_user_turn(text) for text in texts]
        lineup.first.parts.input_processor.requests(
            turns, [params] * len(turns)
        )  # a bad prompt fails before the timing
        groups = [turns[start : start + concurrency] for start in range(0, len(turns), concurrency)]
        runs = race.race(lineup.contestants, groups, params, journal)
    tables = {title: report.summarize(table, runs) for title, table in lineup.tables.items()}
    method = f"{len(texts)} prompts, {concurrency} at a time, {max_tokens} tokens each, T = {params.temperature:g}"
    _show(model, method, tables, as_json)
    errors = {row["name"]: row["error"] for rows in tables.values() for row in rows if row["error"]}
    for name, error in errors.items():
        output.complain(f"the figures of {name} do not hold: {error}")
    if errors:
        raise typer.Exit(1)


def _show(model: str, method: str, tables: dict[str, list[JsonObject]], as_json: bool) -> None:
    from rich.console import Console

    from saguaro.bench import report
    from saguaro.machine.hardware import cpu_name

    if as_json:
        document = {
            "version": _FORMAT_VERSION,
            "model": model,
            "method": method,
            "cpu": cpu_name(),
            "tables": tables,
        }
        output.show(json.dumps(document) + "\n")
        return
    output.show(f"{model} on {cpu_name()}\n{method}; decoding only, medians\n\n")
    console = Console(markup=False, emoji=False, width=None if Console().is_terminal else 160)
    for title, rows in tables.items():
        console.print(title, report.as_table(rows, partial(fit_for, sys.stdout)), highlight=False)


def _default_modes(settings: Settings) -> str:
    if settings.speculator:  # the draft is on another host, where sd cannot run
        return "ar,ssd"
    return "ar,sd,ssd" if settings.draft else "ar"


def _texts(files: list[Path]) -> list[Prompt]:
    mixed = itertools.chain.from_iterable(itertools.zip_longest(*map(read_prompts, files)))
    return [prompt for prompt in mixed if prompt is not None]


def _changes(text: str) -> dict[str, Any]:
    if not re.fullmatch(r"[\w-]+=[^,]+(,[\w-]+=[^,]+)*", text):
        raise OptionError(f"--variant takes NAME=VALUE pairs with commas between, not {text!r}")
    pairs = (pair.split("=", 1) for pair in text.split(","))
    return {name.replace("-", "_"): _value(value) for name, value in pairs}


def _value(text: str) -> Json:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _named(peer: str) -> tuple[str, str]:
    match = re.fullmatch(r"([^=/]+)=(.+)", peer)
    return (match[1], match[2]) if match else (peer, peer)
