"""saguaro serve"""

import os
import re
from typing import Annotated, Any

import typer

from saguaro.cli import output
from saguaro.cli.flags import Model, with_flags
from saguaro.config import Settings
from saguaro.errors import OptionError
from saguaro.extras import require

_KEY_VARIABLE = "SAGUARO_API_KEY"


@with_flags()
def serve(
    model: Model,
    settings: dict[str, Any],
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other hosts in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar=_KEY_VARIABLE, help="Require this key.")] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The name in the API; by default MODEL.")] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Sequences that may wait; more get a 429.")] = 1024,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(help="Sites whose pages may call the API (CORS), or * for all.")
    ] = None,
    log_requests: Annotated[bool, typer.Option(help="A line for each request, without its text.")] = True,
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a page that shows speculation at work."""
    checked = Settings(model, **settings)
    api_key = _key(api_key)
    for flag, given in (("--host", host), ("--served-model-name", served_model_name)):
        if given is not None and not given.strip():
            raise OptionError(f"{flag} is empty")
    origins = [origin for given in allowed_origins or [] for origin in _origins(given)]
    require("server", "saguaro serve")
    from saguaro.launch.assembly import assemble
    from saguaro.server import run
    from saguaro.server.service import ServerSettings

    server_settings = ServerSettings(served_model_name or model, model, api_key, max_queue, origins, log_requests)
    with run.bind(host, port) as listener, assemble(checked, on_loss=output.die) as parts:
        run.Server(parts, server_settings).run_on(listener)


def _key(given: str | None) -> str | None:
    """An empty key is usually a shell variable that was never set. Click would take it for no key at all."""
    key = os.environ.get(_KEY_VARIABLE) if given is None else given
    if key is not None and not key.strip():
        source = _KEY_VARIABLE if key == os.environ.get(_KEY_VARIABLE) else "--api-key"
        raise OptionError(f"{source} is empty, which would let everyone in; give a key, or leave it out altogether")
    # A header cannot carry the spaces around a key, such as the line end of the file that it came from.
    return key and key.strip()


def _origins(given: str) -> list[str]:
    """Separated by commas, or as the JSON list that vLLM takes. A browser sends an origin in lower case."""
    listed = given.strip()
    if listed.startswith("["):
        listed = listed[1:].removesuffix("]").replace('"', "")
    origins = [origin.strip().removesuffix("/").lower() for origin in listed.split(",")]
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
            raise OptionError(f"--allowed-origins takes origins such as https://app.example:8443, or *, not {origin!r}")
    return origins
