"""The report of `saguaro bench --check`. Users send it to us, so it has no paths, names of models or prompts."""

import platform
from collections.abc import Callable
from importlib.metadata import version

from saguaro.config import Settings
from saguaro.errors import DeviceError, OptionError
from saguaro.launch.capacity import make_pool
from saguaro.launch.models import open_target, target_model
from saguaro.machine.device import device_of
from saguaro.machine.placement import Placement, usable_devices
from saguaro.ops.kinds import TRITON
from saguaro.runtime.runner import Runner

# The check brings its own caches, so the model's need hardly any room.
_KV_TOKENS = 64


def check(settings: Settings, show: Callable[[str], None]) -> bool:
    """Loads the target, or its first rank's share, and shows each line as the self-check finds it."""
    device = usable_devices(settings)[0].target
    if device_of(device).backend_kind(settings.backend) is not TRITON:
        raise OptionError(f"--check tests the GPU kernels, and this model would run without them, on {device}")
    checkpoint = open_target(settings)
    checkpoint.fetch(before_download=lambda: None)
    model = target_model(settings, checkpoint, device, {})
    decoder, backend = model.loaded(Placement(device, 1))

    import torch

    from saguaro.ops.cuda.backend import CudaBackend
    from saguaro.ops.cuda.card import Card

    assert isinstance(backend, CudaBackend)
    architecture = decoder.architecture
    show(f"Saguaro {version('saguaro-engine')}, torch {torch.__version__}, Python {platform.python_version()}")
    show(str(Card.of(backend.device)))
    show(f"{len(architecture.layers)} layers of width {architecture.hidden}, {architecture.parameters:,} parameters")
    backend.report = show
    try:
        Runner(decoder, backend, make_pool(_KV_TOKENS, None))
    except DeviceError:
        return False
    show("Passed.")
    return True
