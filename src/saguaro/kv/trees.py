"""Trees as arrays. Each node names its parent, and a root is its own parent."""

import numpy as np

from saguaro.arrays import Ints


def lineage(parents: Ints, nodes: Ints, width: int) -> Ints:
    """[nodes, width]: each node, its parent, its grandparent and so on. The root repeats to fill the row."""
    columns = np.empty((width, len(nodes)), np.int64)
    for column in columns:
        column[:] = nodes
        nodes = parents[nodes]
    return columns.T
