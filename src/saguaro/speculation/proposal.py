"""What a speculator asks the target to verify."""

from collections.abc import Sequence

import msgspec

from saguaro.sampling.coupling import Sparse


class Proposal(msgspec.Struct, array_like=True, frozen=True):
    """A tree of tokens below the last verified one. An empty one makes the round a plain decoding step."""

    tokens: list[int] = []
    parents: list[int] = []  # for each token, the index of an earlier one, or -1 for the last verified token
    q: list[Sparse | None] = []  # for each token of a chain, None where it was certain; empty if all were
    hit: bool | None = None  # whether the outcome before it was in the speculation cache; None if nothing was cached
    from_backup: bool = False  # the fast backup drafted it

    def cut(self, nodes: int) -> "Proposal":
        """Its first nodes, which are its likeliest and form a tree too."""
        if len(self.tokens) <= nodes:
            return self
        return Proposal(self.tokens[:nodes], self.parents[:nodes], self.q[:nodes], self.hit, self.from_backup)

    def depths(self) -> list[int]:
        depths = [0] * (len(self.parents) + 1)  # the last entry is the root's, which -1 finds
        for index, parent in enumerate(self.parents):
            depths[index] = depths[parent] + 1
        return depths[:-1]

    def path_of(self, tokens: Sequence[int]) -> list[int]:
        """The indices of these tokens, from the root down, as far as the tree has them."""
        path: list[int] = []
        last = -1
        for index, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if len(path) == len(tokens):
                break
            if parent == last and token == tokens[len(path)]:
                path.append(index)
                last = index
        return path

    def accepted_path(self, chosen: Sequence[int]) -> list[int]:
        """The accepted path, given the target's token after the root and after each node.

        From the root, it follows the child that is the target's token until there is none.
        """
        path: list[int] = []
        last = -1
        for index, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if parent == last and token == chosen[last + 1]:
                path.append(index)
                last = index
        return path
