"""saguaro plan"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from saguaro.cli import output
from saguaro.config import Settings
from saguaro.errors import OptionError

if TYPE_CHECKING:
    from saguaro.policy.cards import Card, Host

_TIMES = "MS, or ROWS:MS,ROWS:MS where rows are not free"
_BATCHES = (1, 2, 4, 8, 16, 32)


def plan(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="A target to estimate times for.")] = None,
    draft: Annotated[str | None, typer.Option(help="Its draft. Only the two configs are read.")] = None,
    gpu: Annotated[str | None, typer.Option(help="The card that they run on, such as h100 or rtx4090.")] = None,
    memory: Annotated[
        float | None, typer.Option(min=1, max=4096, help="The card's GB. Prints the layouts for it.")
    ] = None,
    cpu_cores: Annotated[int, typer.Option(min=1, max=1024, help="Of the CPU that takes what the card cannot.")] = 8,
    cpu_gb_per_s: Annotated[float, typer.Option(min=1, max=1e4, help="That CPU's memory bandwidth.")] = 80,
    tensor_parallel_size: Annotated[int, typer.Option(min=1, max=256, help="Cards that share the target.")] = 1,
    quantization: Annotated[str | None, typer.Option(help="The target's weights: none, int8 or int4.")] = None,
    context: Annotated[int, typer.Option(min=0, max=1 << 24, help="Tokens that each sequence holds.")] = 512,
    gb_per_s: Annotated[float | None, typer.Option(help="A card's memory bandwidth, in place of the table's.")] = None,
    tflops: Annotated[float | None, typer.Option(help="A card's dense 16-bit rate, in place of the table's.")] = None,
    verify_ms: Annotated[str | None, typer.Option(help=f"One target pass: {_TIMES}.")] = None,
    draft_ms: Annotated[str | None, typer.Option(help=f"One draft step: {_TIMES}.")] = None,
    acceptance: Annotated[float | None, typer.Option(help="The chance that a drafted token is accepted.")] = None,
    hit_rate: Annotated[float | None, typer.Option(help="At --lookahead and --cache-budget; by default 0.87.")] = None,
    lookahead: Annotated[int, typer.Option(min=1, max=32, help="The K at which the hit rate holds.")] = 5,
    cache_budget: Annotated[int, typer.Option(min=1, help="The B at which the hit rate holds.")] = 18,
    drafter: Annotated[
        str | None, typer.Option(help="model, head, block or assistant; by default the draft's.")
    ] = None,
    late_share: Annotated[float | None, typer.Option(help="Of its acceptance, that a head keeps in ssd.")] = None,
    trees: Annotated[bool, typer.Option(help="Weigh trees as well as chains.")] = True,
    run: Annotated[Path | None, typer.Option(help="Take what is not given from a bench --round-log file.")] = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, max=256, help="A batch size; by default 1 to 32.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Predict each mode's speed by batch size, with its best shape, budget and backup. No model is loaded."""
    from saguaro.cli import plan_basis
    from saguaro.policy.cards import Host

    if model is not None:
        card = plan_basis.card_of(gpu, gb_per_s, tflops)
        if memory is not None:
            if tensor_parallel_size > 1 or run or verify_ms or draft_ms or acceptance or hit_rate or batch:
                raise OptionError("--memory plans one sequence on one card; leave out ranks, times, rates and batches")
            settings = Settings(model, draft, quantization=quantization)
            _show_layouts(settings, replace(card, memory_gb=memory), Host(cpu_cores, cpu_gb_per_s), as_json)
            return
        basis = plan_basis.estimated(model, draft, card, tensor_parallel_size, quantization, context, run)
    elif (
        draft or gpu or memory or quantization or gb_per_s is not None or tflops is not None or tensor_parallel_size > 1
    ):
        raise OptionError("a draft, a card or a precision needs the MODEL that it is for")
    elif run is not None:
        basis = plan_basis.recorded(run)
    else:
        basis = plan_basis.given(verify_ms, draft_ms, acceptance)
    basis = basis.with_times(verify_ms, draft_ms).with_rates(acceptance, hit_rate, lookahead, cache_budget)
    basis = basis.with_drafter(drafter, late_share)
    notes = [*basis.notes, *basis.assumptions]

    rows = [basis.best(mode, size, trees) for size in batch or _BATCHES for mode in basis.modes]
    rates = basis.rates
    if as_json:
        document = {"version": 1, "rates": asdict(rates), "best": rows, "recorded": basis.checks, "notes": notes}
        output.show(json.dumps(document) + "\n")
        return
    known = f"{rates.hit_rate:.2f} at K = {rates.lookahead}, B = {rates.budget}"
    lines = [
        *notes,
        f"Acceptance {rates.acceptance:.2f}; hit rate {known}.",
        "Tokens/s of the whole batch. The target has the same hardware in each mode; ssd's draft has its own.",
    ]
    output.show("\n".join(lines) + "\n")
    for table in (rows, basis.checks):
        output.table(table)


def _show_layouts(settings: Settings, card: "Card", host: "Host", as_json: bool) -> None:
    from saguaro.cli.plan_layouts import layout_rows

    rows = layout_rows(settings, card, host)
    notes = [
        "These figures are estimates in tokens/s, from the configs and the data sheets. Nothing was run.",
        f"The CPU has {host.cores} cores and {host.gb_per_s:g} GB/s, and 3 guesses in 4 are taken to be right.",
    ]
    if as_json:
        output.show(json.dumps({"version": 1, "layouts": rows, "notes": notes}) + "\n")
        return
    output.show("\n".join(notes) + "\n")
    output.table(rows)
