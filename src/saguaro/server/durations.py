"""How long a model stays loaded, as Ollama writes it: seconds, or a text such as 1h30m. Below zero is for ever."""

import math
import re

_UNITS_S = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "": 1.0}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = rf"({_NUMBER})(ns|us|ms|s|m|h|$)"


def seconds(given: object) -> float:
    text = f"{given:f}" if isinstance(given, float) else str(given).strip()
    if len(text) > 64 or not re.fullmatch(rf"[-+]?(?:{_PART})+", text):
        raise ValueError("a number of seconds, or a time such as 90s, 5m or 1h30m; below zero is for ever")
    total_s = sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(_PART, text))
    return math.inf if total_s and text.startswith("-") else total_s
