"""The layouts of `saguaro plan` for one card beside a CPU: what `auto` would weigh on a machine that is described."""

from concurrent.futures import Future
from dataclasses import replace

from saguaro.config import Settings
from saguaro.errors import CapacityError
from saguaro.json_types import JsonObject
from saguaro.launch.fitting import Machine
from saguaro.launch.models import aux_layers_of, open_draft, open_target
from saguaro.launch.resolve import Resolved
from saguaro.launch.split_options import Option, options_of
from saguaro.machine.device import Cuda
from saguaro.machine.hardware import Core, Hardware
from saguaro.machine.placement import Devices
from saguaro.policy.cards import Card, Host

_CARD = "cuda:0"
_PLENTY_BYTES = 1 << 50


def described_options(settings: Settings, card: Card, host: Host) -> list[Option]:
    """First the target alone, and then with the draft on each device. The host's memory is taken to suffice."""
    card_bytes = Cuda.usable_bytes(card.memory_gb * 2**30, card.memory_gb * 2**30, settings.gpu_memory_utilization)
    machine = Machine(
        Hardware(tuple(Core((index,)) for index in range(host.cores)), host.cores),
        [Devices(_CARD, _CARD), Devices(_CARD, "cpu")],
        lambda device: card_bytes if device == _CARD else _PLENTY_BYTES,
    )
    alone = Resolved(settings, {}, open_target(settings), Future())
    options = options_of(alone, machine, card, host)
    if not options:
        raise CapacityError(f"a card of {card.memory_gb:g} GB has no room for any part of {settings.model}")
    if settings.draft:
        draft = open_draft(settings, settings.draft)
        # A head that reads the target's cache cannot draft for a split one.
        with_draft = options_of(replace(alone, draft=draft, aux_layers=aux_layers_of(draft)), machine, card, host)
        options += [own for own in with_draft if not (own.fit.split and aux_layers_of(draft).reads_cache)]
    return options


def layout_rows(settings: Settings, card: Card, host: Host) -> list[JsonObject]:
    alone, *with_draft = described_options(settings, card, host)
    rows = [_row(alone, "", "ar")]
    for option in with_draft:
        draft_on = "card" if option.devices.draft == _CARD else "CPU"
        rows += [_row(option, draft_on, mode) for mode in option.speeds if mode != "ar"]
    return rows


def _row(option: Option, draft_on: str, mode: str) -> JsonObject:
    return {"on the CPU": str(option.fit.split), "draft on": draft_on, "mode": mode, "predicted": option.speeds[mode]}
