"""Compiles a split model's pass."""

from collections.abc import Callable
from typing import Any

from saguaro.kv.batch import Batch
from saguaro.ops.backend import Forward, ModelBackend, Outputs
from saguaro.ops.cpu import CpuBackend
from saguaro.runtime.split.host_stage import Crossing, HostStage
from saguaro.runtime.split.stages import HostRun, Node, staged


def compile_split(
    forward: Forward, card: ModelBackend, host: CpuBackend, state_width: int = 0
) -> Callable[[Batch], Outputs]:
    steps, logits = staged(forward, host.holds)
    output_only = _output_only(steps)
    crossing = Crossing()
    stages = {step: HostStage(step, output_only, host, crossing) for step in steps if isinstance(step, HostRun)}
    last_uses = {own: step for step in steps for own in step.inputs}

    def on_card(ops: Any) -> Any:
        values: dict[Node, Any] = {}
        for step in steps:
            if isinstance(step, HostRun):
                results = ops.on_host(stages[step], [values[own] for own in step.inputs])
                values.update(zip(step.results, results, strict=True))
            else:
                step.apply(ops, values)
            # The card's memory is free again once nothing refers to a value.
            for own in set(step.inputs):
                if last_uses[own] is step:
                    del values[own]
        return values[logits]

    run = card.compile(on_card, state_width)

    def run_both(batch: Batch) -> Outputs:
        crossing.batch = batch
        return run(batch)

    return run_both


def _output_only(steps: list[Node | HostRun]) -> set[Node]:
    """The nodes that have only the rows that want logits."""
    found: set[Node] = set()
    for step in steps:
        for node in step.nodes if isinstance(step, HostRun) else [step]:
            if node.op == "outputs" or any(own in found for own in node.inputs):
                found.add(node)
    return found
