"""The entry point of a worker's process. It serves one model until SIGTERM, or only describes some."""

import logging
import os
import signal
import socket
from typing import NoReturn

from saguaro.chat.template import ChatTemplate
from saguaro.checkpoints.encoders import IsEncoder
from saguaro.config import Settings
from saguaro.errors import SaguaroError
from saguaro.launch.child import join_parent
from saguaro.launch.models import load_tokenizer, open_target
from saguaro.server import one_model
from saguaro.server.cards import Card, decoder_card, encoder_card
from saguaro.server.hosting.messages import Describe, Failed, Load, Ready, Room
from saguaro.server.hosting.reserving import Reserving
from saguaro.server.settings import ListedModel, ServerSettings
from saguaro.terminal import log_to_standard_error
from saguaro.transport.channel import SocketChannel

logger = logging.getLogger("saguaro")


def main() -> None:
    # Its group is in the terminal's background, where writing could otherwise stop it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    channel = join_parent()
    channel.expect(Load | Describe | Room)
    order = channel.receive(None)
    if isinstance(order, Describe):
        for model in order.models:
            channel.send(_describe(model))
    else:
        log_to_standard_error(f"[{order.model.name}] ")
        try:
            _serve(order, channel)
        except SaguaroError as error:
            channel.send(Failed(str(error)))
    # Another model may be waiting for the memory, and Python would take a second to tidy up.
    os._exit(0)


def _serve(load: Load, channel: SocketChannel) -> None:
    settings = ServerSettings(max_queue=load.max_queue, logs_requests=load.logs_requests)
    neighbours = Reserving(channel, load)
    with socket.socket(socket.AF_UNIX) as listener, one_model.loaded(load.model, settings, _die, neighbours) as server:
        listener.bind(load.socket)
        listener.listen(socket.SOMAXCONN)
        signal.signal(signal.SIGTERM, server.stop)
        channel.send(Ready(server.describe(), one_model.card_bytes()))
        server.run_on(listener)


def _die(error: SaguaroError) -> NoReturn:
    logger.error("%s", error)
    os._exit(1)


def _describe(model: ListedModel) -> Card:
    settings = Settings(**model.settings)
    try:
        checkpoint = open_target(settings)
        tokenizer = load_tokenizer(checkpoint)
        if settings.chat_template is not None:
            tokenizer.use_template(settings.chat_template)
        limits = (checkpoint.architecture.max_positions, settings.max_model_len, settings.kv_cache_tokens)
        return decoder_card(checkpoint, tokenizer, ChatTemplate(tokenizer), min(filter(None, limits)))
    except IsEncoder as found:
        return encoder_card(found.files, None)
    except SaguaroError as error:
        return Card(problem=str(error))


if __name__ == "__main__":
    main()
