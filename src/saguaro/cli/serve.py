"""saguaro serve"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from saguaro.cli import output
from saguaro.cli.flags import with_flags
from saguaro.config import Settings
from saguaro.errors import OptionError
from saguaro.extras import require
from saguaro.request import SamplingParams
from saguaro.server import durations
from saguaro.server.hosting import config_file
from saguaro.server.settings import ListedModel, ServerSettings, untagged

_KEY_VARIABLE = "SAGUARO_API_KEY"


@with_flags(sampling=config_file.SAMPLING)
def serve(
    settings: dict[str, Any],
    sampling: dict[str, Any],
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL...", help="Hub ids, folders, GGUF files or Ollama's names.", show_default=False),
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file that lists models, each with its settings.")] = None,
    ollama_models: Annotated[bool, typer.Option("--ollama-models", help="Serve all that Ollama has pulled.")] = False,
    system: Annotated[str | None, typer.Option(help="The system message of a chat that brings none.")] = None,
    keep_alive: Annotated[
        str | None, typer.Option(help="How long an idle model stays loaded: 5m by default, and -1 for ever.")
    ] = None,
    max_memory: Annotated[
        float | None, typer.Option(min=0.1, max=1e6, help="GB of the host's memory for all models together.")
    ] = None,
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
    api_key = _key(api_key)
    for flag, given in (("--host", host), ("--served-model-name", served_model_name)):
        if given is not None and not given.strip():
            raise OptionError(f"{flag} is empty")
    origins = [origin for given in allowed_origins or [] for origin in _origins(given)]
    server_settings = ServerSettings(api_key, max_queue, origins, log_requests)
    SamplingParams(**sampling)  # a bad value fails here, before anything loads
    if "lora_modules" in settings and models:
        # vLLM takes several after one flag, and here all but the first would pass for models.
        further = [given for given in models if "=" in given and not os.path.exists(given)]
        settings["lora_modules"] |= dict(given.split("=", 1) for given in further)
        models = [given for given in models if given not in further]
    usual = ListedModel("", settings, sampling=sampling, system=system, keep_alive_s=_keep_alive_s(keep_alive))
    listed = _listed(models or [], config, ollama_models, usual)
    if served_model_name:
        if len(listed) > 1:
            raise OptionError("--served-model-name is for one model; a --config file can name several")
        listed = [replace(listed[0], name=served_model_name)]
    names = [untagged(name) for model in listed for name in model.names]
    if twice := [name for name in names if names.count(name) > 1]:
        raise OptionError(f"{f'{config}: ' if config else ''}the name {twice[0]!r} is given twice")
    require("server", "saguaro serve")
    from saguaro.server import one_model, run

    with run.bind(host, port) as listener:
        if len(listed) > 1 or config or ollama_models or keep_alive or max_memory:
            from saguaro.server.hosting.front import Front

            Front(listed, server_settings, int(max_memory * 1e9) if max_memory else None).run_on(listener)
        else:
            with one_model.loaded(listed[0], server_settings, output.die) as server:
                server.run_on(listener)


def _listed(sources: list[str], config: Path | None, with_ollama: bool, usual: ListedModel) -> list[ListedModel]:
    def named(source: str) -> ListedModel:
        own = {**usual.settings, "model": source}
        Settings(**own)
        return replace(usual, name=source, settings=own)

    listed = [*map(named, sources), *(config_file.read_config(config, usual) if config else ())]
    names = [untagged(name) for model in listed for name in model.names]
    if with_ollama:
        from saguaro.checkpoints import ollama_store

        if not ollama_store.names():
            places = " or ".join(map(str, ollama_store.stores()))
            raise OptionError(f"--ollama-models: there are none in {places}; OLLAMA_MODELS names another folder")
        listed += [named(name) for name in ollama_store.names() if untagged(name) not in names]
    if not listed:
        raise OptionError("give a MODEL, --config FILE or --ollama-models")
    return listed


def _keep_alive_s(given: str | None) -> float | None:
    try:
        return None if given is None else durations.seconds(given)
    except ValueError as error:
        raise OptionError(f"--keep-alive must be {error}") from None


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
