"""Traces a pass, and orders its ops so that as few runs of them as possible are the CPU's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from saguaro.ops.backend import Forward


@dataclass(eq=False)
class Node:
    """An op of the pass. It also stands for its result, among the arguments of later ones."""

    op: str
    arguments: tuple[Any, ...]

    @property
    def inputs(self) -> list["Node"]:
        return [argument for argument in self.arguments if isinstance(argument, Node)]

    def apply(self, ops: Any, values: dict["Node", Any]) -> None:
        values[self] = getattr(ops, self.op)(*(values[own] if isinstance(own, Node) else own for own in self.arguments))


@dataclass(eq=False)
class HostRun:
    """Ops that the CPU runs without a break."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)  # that it is sent
    results: list[Node] = field(default_factory=list)  # that it sends back

    def has(self, node: Node) -> bool:
        return node in self.nodes or node in self.inputs

    def add(self, node: Node) -> None:
        self.inputs += [own for own in dict.fromkeys(node.inputs) if not self.has(own)]
        self.nodes.append(node)


class _Tracer:
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def __getattr__(self, op: str) -> Callable[..., Node]:
        return partial(self._note, op)

    def _note(self, op: str, *arguments: Any) -> Node:
        self.nodes.append(Node(op, arguments))
        return self.nodes[-1]


def staged(forward: Forward, is_hosts: Callable[[object], bool]) -> tuple[list[Node | HostRun], Node]:
    """The card's ops with the CPU's runs among them, and the logits. `is_hosts` knows the CPU's weights and caches."""
    tracer: Any = _Tracer()
    logits: Node = forward(tracer)
    steps: list[Node | HostRun] = []
    run = HostRun()
    for node in tracer.nodes:
        if _runs_on_host(node, run, is_hosts):
            run.add(node)
            continue
        # The card's op goes before the open run, unless it needs that run's results.
        if any(own in run.nodes for own in node.inputs):
            steps.append(run)
            run = HostRun()
        steps.append(node)
    if run.nodes:
        steps.append(run)

    needed = {logits, *(own for step in steps for own in step.inputs)}
    for step in steps:
        if isinstance(step, HostRun):
            step.results = [node for node in step.nodes if node in needed]
    return steps, logits


def _runs_on_host(node: Node, run: HostRun, is_hosts: Callable[[object], bool]) -> bool:
    for operand in _leaves(node.arguments):
        if not isinstance(operand, Node | int | float | str | None):  # so it is a weight or a cache
            return is_hosts(operand)
    # An op without weights stays on the CPU if it continues the work there, and needs nothing more sent.
    return node.op not in ("emit", "states") and all(map(run.has, node.inputs))


def _leaves(argument: object) -> Iterator[object]:
    if isinstance(argument, tuple | list):
        for part in argument:
            yield from _leaves(part)
    else:
        yield argument
