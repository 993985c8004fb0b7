"""What a commit asks of a model's caches. It is plain data, so that it can be sent to other ranks."""

import msgspec


class Fold(msgspec.Struct, array_like=True):
    """Accepted rows that join a recurrent state."""

    state: int
    position: int  # of the first
    slots: list[int]  # where they were logged


class Changes(msgspec.Struct, tag=True):
    restores: dict[int, int] = {}  # by state, the saved one that it becomes a copy of
    moves: list[tuple[int, int]] = []  # keys and values, from one slot to another
    recent_moves: list[tuple[int, int]] = []  # the same in windowed layers
    folds: list[Fold] = []

    def __bool__(self) -> bool:
        return bool(self.restores or self.moves or self.recent_moves or self.folds)
