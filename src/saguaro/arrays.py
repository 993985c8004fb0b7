"""Names for the arrays of bookkeeping, and the operations on tables and trees that are made of such arrays."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Doubles = NDArray[np.float64]
Flags = NDArray[np.bool_]
Floats = NDArray[np.float32]
Bytes = NDArray[Any]  # of uint8, which the stubs of numpy lose track of in arithmetic

# A named tuple of arrays that have the same length.
Table = TypeVar("Table", bound=tuple[Any, ...])


def stacked(*tables: Table) -> Table:
    """The rows of all the tables, one table after another."""
    return type(tables[0])(*[np.concatenate(columns) for columns in zip(*tables, strict=True)])


def taken(table: Table, rows: Ints) -> Table:
    """A table of these rows."""
    return type(table)(*[column[rows] for column in table])


def lineage(parents: Ints, nodes: Ints, width: int) -> Ints:
    """[nodes, width]: each node, its parent, and so on. A root is its own parent, and repeats to fill the row."""
    columns = np.empty((width, len(nodes)), np.int64)
    for column in columns:
        column[:] = nodes
        nodes = parents[nodes]
    return columns.T
