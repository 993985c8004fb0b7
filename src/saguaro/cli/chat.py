"""saguaro chat"""

import io
import sys
from dataclasses import replace
from typing import Annotated, Any

import typer

from saguaro.cli import output
from saguaro.cli.chat_input import read_message
from saguaro.cli.flags import SAMPLING, Model, TemplateVariables, with_flags
from saguaro.config import Settings
from saguaro.errors import ModelError, OptionError, PromptError
from saguaro.request import SamplingParams


@with_flags(sampling=[name for name in SAMPLING if name not in ("n", "logprobs", "prompt_logprobs")])
def chat(
    model: Model,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    chat_template_kwargs: TemplateVariables = None,
) -> None:
    """Talk with a model. /help lists the commands, Ctrl-C cuts an answer short, and Ctrl-D leaves."""
    checked = Settings(model, **settings)
    SamplingParams(**sampling)  # a bad value fails here, before anything loads
    from saguaro.cli.chat_session import ChatSession
    from saguaro.launch.assembly import assemble

    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that a stray byte spoils only its own line
    with assemble(checked, on_loss=output.die) as parts:
        if not parts.input_processor.tokenizer.has_chat_template:
            raise PromptError(f"{model} has no chat template; use saguaro generate")
        session = ChatSession(parts, replace(parts.input_processor.defaults, **sampling), system, chat_template_kwargs)
        while not session.is_over:
            try:
                session.take(read_message())
            except (PromptError, OptionError, ModelError) as error:
                output.complain(error)
