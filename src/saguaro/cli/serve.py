"""saguaro serve"""

from typing import Annotated, Any

import typer

from saguaro.cli import output
from saguaro.cli.flags import Model, with_flags
from saguaro.config import Settings
from saguaro.errors import OptionError
from saguaro.extras import require


@with_flags()
def serve(
    model: Model,
    settings: dict[str, Any],
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other hosts in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="SAGUARO_API_KEY", help="Require this bearer token.")] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The name in the API; by default MODEL.")] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="Sequences that may wait; more get a 429.")] = 1024,
) -> None:
    """Serve an OpenAI-compatible API, and a page that shows speculation at work."""
    checked = Settings(model, **settings)
    if api_key is not None and not api_key.strip():
        raise OptionError("--api-key is empty, which would let everyone in")
    require("server", "saguaro serve")
    from saguaro.launch.assembly import assemble
    from saguaro.server import run
    from saguaro.server.app import Site

    with run.bind(host, port) as listener, assemble(checked, on_loss=output.die) as parts:
        run.Server(parts, Site(served_model_name or model, model, api_key, max_queue)).run_on(listener)
