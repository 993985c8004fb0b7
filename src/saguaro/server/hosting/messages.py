"""What the front and a worker tell each other while a model loads. Both are of one release."""

import msgspec

from saguaro.server.cards import Card
from saguaro.server.settings import ListedModel


class Load(msgspec.Struct, tag=True):
    model: ListedModel
    socket: str  # to serve on
    folder: str  # that all workers share
    max_queue: int
    logs_requests: bool
    max_bytes: int | None  # the most that a model may take of the host's memory


class Describe(msgspec.Struct, tag=True):
    """Asks for a card for each model, in this order, and for none of them to be loaded."""

    models: list[ListedModel]


class Needs(msgspec.Struct, tag=True):
    host_bytes: int
    mapped_bytes: int = 0  # the part that lies in mapped files, which the system reports as free
    fits_card: bool = True  # as the GPUs are now


class Room(msgspec.Struct, tag=True):
    """The answer to `Needs`. Unless it is final, a model has left, and the worker asks again."""

    is_final: bool


class Ready(msgspec.Struct, tag=True):
    card: Card
    card_bytes: int


class Failed(msgspec.Struct, tag=True):
    reason: str


FromWorker = Needs | Ready | Failed | Card
