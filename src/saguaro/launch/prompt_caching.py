"""Opens the prompt cache under a key that changes whenever the bits of the model's caches could."""

import hashlib
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

from saguaro.checkpoints.digest import content_digest
from saguaro.config import Settings
from saguaro.engine.prompt_cache import PromptCache
from saguaro.kv import files
from saguaro.launch.models import Model
from saguaro.machine.device import device_of
from saguaro.ops import _native
from saguaro.ops.kinds import NATIVE, TRITON
from saguaro.runtime.runner import Runner


def open_prompt_cache(settings: Settings, target: Model, runner: Runner, stack: ExitStack) -> PromptCache | None:
    if settings.prompt_cache is None:
        return None
    model = (
        files.VERSION,
        content_digest(target.checkpoint),
        settings.load_format,
        target.precision,
        target.split,
        target.aux_layers,
        _kernels(target),
    )
    own = files.PromptFiles(Path(settings.prompt_cache).expanduser(), int(settings.prompt_cache_gb * 1e9))
    return PromptCache(stack.enter_context(closing(own)), runner, hashlib.sha256(repr(model).encode()).digest())


def _kernels(target: Model) -> list[object]:
    """Instruction sets round differently, and so may cards, libraries and any two releases."""
    packages = ["saguaro-engine", *["torch"] * (target.kind is not NATIVE), *["triton"] * (target.kind is TRITON)]
    return [
        [version(package) for package in packages],
        packages,
        hashlib.sha256(Path(_native.__file__).read_bytes()).hexdigest(),
        _native.instruction_sets(),
        device_of("cpu").description(),
        device_of(target.device).description(),
    ]
