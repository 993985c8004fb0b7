"""What a pass of a named model reads and multiplies, from its config alone."""

from saguaro.config import Settings
from saguaro.launch.models import target_model
from saguaro.models.sources import open_model
from saguaro.theory.cards import Workload


def workload_of(name: str, quantization: str | None, context: int) -> Workload:
    settings = Settings(name, quantization=quantization)
    model = target_model(settings, open_model(name), "cuda:0", {})
    shape, footprint = model.checkpoint.architecture, model.footprint()
    # A pass looks up a few rows of the embedding, and reads all of it only where it is also the head.
    used = shape.parameters - (0 if shape.tied else shape.vocab * shape.hidden)
    weight_bytes = footprint.weight_bytes * used / shape.parameters
    return Workload(shape.layers, used, weight_bytes, context * footprint.kv_bytes_per_token)
