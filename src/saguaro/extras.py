"""Features whose packages are not in the base install."""

import importlib.util

from saguaro.errors import SaguaroError

# Each extra of pyproject.toml: its modules, and the packages that hold them.
EXTRAS = {
    "cuda": {"triton": "triton"},
    "server": {name: name for name in ("fastapi", "uvicorn", "prometheus_client")},
    "remote": {"zmq": "pyzmq"},
    "vision": {"PIL": "pillow", "accelerate": "accelerate"},
    "embeddings": {"sentence_transformers": "sentence-transformers"},
}


def require(extra: str, purpose: str) -> None:
    missing = [package for module, package in EXTRAS[extra].items() if importlib.util.find_spec(module) is None]
    if missing:
        raise SaguaroError(
            f"{purpose} needs the extra {extra!r}, which is not installed: pip install {' '.join(missing)}"
        )
