"""A worker's side of sharing the machine: it works out what its model needs, and waits until the front has room."""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from saguaro.checkpoints.encoders import EncoderFiles
from saguaro.errors import CapacityError
from saguaro.launch.fitting import Machine, fit_on, needs_of
from saguaro.launch.neighbours import Neighbours
from saguaro.launch.resolve import Resolved
from saguaro.machine.device import device_of
from saguaro.models.split import UNSPLIT
from saguaro.server.hosting.messages import Load, Needs
from saguaro.server.hosting.turns import Turns
from saguaro.transport.channel import SocketChannel

# Room is made for this much of a KV cache, unless the settings give its size.
USUAL_TOKENS = 8192
_MIN_TOKENS = 512
# Python, the tokenizer, activations and any speculator's process. An encoder also has torch.
_PROCESS_BYTES = 400 << 20
_ENCODER_PROCESS_BYTES = 900 << 20


class Reserving(Neighbours):
    def __init__(self, channel: SocketChannel, load: Load) -> None:
        self._channel = channel
        self._max_bytes = load.max_bytes
        self._turns = Turns(Path(load.folder))

    def turn(self) -> AbstractContextManager[object]:
        return self._turns.take()

    def make_room(self, resolved: Resolved) -> Resolved:
        settings = resolved.settings
        machine = Machine.detect(settings, settings.tensor_parallel_size)
        asked = settings.kv_cache_tokens or settings.max_model_len
        tokens = asked or min(USUAL_TOKENS, resolved.target.architecture.max_positions)
        on_host = [own for own in needs_of(resolved, machine, machine.placements[0], UNSPLIT) if not own.on_accelerator]
        fixed = _PROCESS_BYTES + sum(own.fixed_bytes(1, tokens) for own in on_host)
        per_token = sum(own.kv_bytes_per_token for own in on_host)
        if self._max_bytes and per_token:
            tokens = asked or min(tokens, max(_MIN_TOKENS, (self._max_bytes - fixed) // per_token))
            resolved = replace(resolved, settings=replace(settings, kv_cache_tokens=tokens))
        needs = Needs(fixed + tokens * per_token, sum(own.mapped_bytes for own in on_host))
        self._check(needs)
        resolved.download()
        while not self._ask(Needs(needs.host_bytes, needs.mapped_bytes, _fits_card(resolved, machine, tokens))):
            pass
        return resolved

    def make_room_for_encoder(self, files: EncoderFiles) -> None:
        files.fetch()
        needs = Needs(_ENCODER_PROCESS_BYTES + files.size_bytes)
        self._check(needs)
        while not self._ask(needs):
            pass

    def _check(self, needs: Needs) -> None:
        if self._max_bytes and needs.host_bytes > self._max_bytes:
            raise CapacityError(
                f"it needs {needs.host_bytes / 1e9:.1f} GB, and --max-memory leaves a model "
                f"{self._max_bytes / 1e9:.1f} GB; try quantization or a smaller max_model_len"
            )

    def _ask(self, needs: Needs) -> bool:
        self._channel.send(needs)
        return bool(self._channel.receive(None).is_final)


def _fits_card(resolved: Resolved, machine: Machine, tokens: int) -> bool:
    on = machine.placements[0]
    if not device_of(on.target).is_accelerator:
        return True
    try:
        return fit_on(resolved, machine, on).capacity.kv_tokens >= tokens
    except CapacityError:
        return False
