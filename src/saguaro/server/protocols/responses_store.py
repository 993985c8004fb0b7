"""Keeps the latest output items of the Responses API in memory, for clients that send back only their ids."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from saguaro.codec import limits
from saguaro.codec.bodies import Object
from saguaro.codec.refusal import Refusal
from saguaro.codec.replies import compact
from saguaro.server.protocols.responses_history import Item


class ItemStore:
    """An id is random, and only the client that got the item knows it. The items that were used last stay."""

    def __init__(self) -> None:
        self._items: OrderedDict[str, str] = OrderedDict()  # in JSON
        self._size_bytes = 0
        self._lock = threading.Lock()

    def keep(self, item: Object) -> None:
        encoded = compact(item)
        with self._lock:
            self._size_bytes += len(encoded) - len(self._items.pop(item["id"], ""))
            self._items[item["id"]] = encoded
            while self._size_bytes > limits.STORED_BYTES:
                self._size_bytes -= len(self._items.popitem(last=False)[1])

    def resolved(self, items: Iterable[Item]) -> list[Item]:
        """Each reference becomes its item. One to an item that is not here stays a reference."""
        whole = []
        size_bytes = 0
        for item in items:
            encoded = self._find(item.id or "") if item.kind == "item_reference" else ""
            size_bytes += len(encoded)
            if size_bytes > limits.BODY_BYTES:
                raise Refusal(400, f"input refers to more than {limits.BODY_BYTES >> 20} MiB of items", "input")
            whole.append(Item.model_validate_json(encoded) if encoded else item)
        return whole

    def _find(self, item_id: str) -> str:
        with self._lock:
            if item_id in self._items:
                self._items.move_to_end(item_id)
            return self._items.get(item_id, "")
