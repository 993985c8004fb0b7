"""What a forked process inherits of an engine: its memory and its sockets, but none of its threads.

Destroying those objects would wait for threads that do not exist, or end what the parent still uses.
So a fork leaves them alone. It may start engines of its own.
"""

import ctypes
import functools
import os
import sys
import weakref
from typing import TypeVar

_Marked = TypeVar("_Marked")

_marked: weakref.WeakSet[object] = weakref.WeakSet()


def left_alone_by_forks(value: _Marked) -> _Marked:
    """Marks an object that owns threads or connections, so that no fork ever destroys it."""
    _watch_for_forks()
    _marked.add(value)
    return value


@functools.cache
def _watch_for_forks() -> None:
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    for value in _marked:
        # A reference that is never given back. One in a list would be, when the interpreter exits,
        # and `gc.freeze` would also stop the collection of the program's own objects.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    if "torch" in sys.modules:
        # With more than one thread, OpenMP would wait for those of the parent.
        sys.modules["torch"].set_num_threads(1)
