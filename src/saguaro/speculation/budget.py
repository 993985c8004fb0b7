"""The cache budget, sized to the time that a verification leaves."""

# A hit that makes the verifier wait undoes several rounds of growth.
_GROWTH, _SHRINKING = 0.5, 0.85


class Budget:
    """Moves between two bounds. It is fixed if they are equal."""

    def __init__(self, least: int, most: int) -> None:
        self._least, self._most = least, most
        self._size: float = (least * most) ** 0.5

    @property
    def outcomes(self) -> int:
        return round(self._size)

    def observe(self, all_finished: bool, hit_unfinished: bool) -> None:
        """The state of drafting ahead when the outcome came."""
        size = self._size + _GROWTH if all_finished else self._size * _SHRINKING if hit_unfinished else self._size
        self._size = max(self._least, min(self._most, size))
