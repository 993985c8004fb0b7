"""Names for parsed JSON, and for data of the same shape such as GGUF metadata. Whoever reads it checks its types."""

from collections.abc import Mapping
from typing import Any

Json = Any
JsonObject = dict[str, Json]
JsonMapping = Mapping[str, Json]  # an object that is only read
