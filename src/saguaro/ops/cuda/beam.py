"""Chooses the nodes of each draft step on the device, so that the steps of a branch need no word from the host."""

import math

import torch
from torch import Tensor

# A draft's choice goes before a rival with the same score.
_PREMIUM = 1e-6


class Beam:
    """Each branch keeps its `beam_width` likeliest paths of the current length. A branch's rows lie together."""

    def __init__(self, branches: int, beam_width: int, device: torch.device) -> None:
        self._branches, self._beam_width = branches, beam_width
        self._log_probs = torch.zeros(branches, dtype=torch.float64, device=device)
        # [rows, steps so far]: the tokens of each path, and the row in which each of them ran.
        self.tokens = torch.empty(branches, 0, dtype=torch.int64, device=device)
        self.ancestors = torch.empty_like(self.tokens)

    def advance(self, ranked: Tensor) -> Tensor:
        """Takes what `Sampling.choose_and_rank` made of the last step. Returns each new row's parent and token.

        A lane for which no token was left gets the token -1.
        """
        scores, tokens = ranked.unbind(2)
        log_odds = scores[:, 1:].log_softmax(1).nan_to_num(-math.inf, neginf=-math.inf)
        rivals = log_odds.masked_fill(tokens[:, 1:] == tokens[:, :1], -math.inf)
        paths = self._log_probs[:, None] + torch.cat([log_odds[:, :1] + _PREMIUM, rivals], 1)

        by_branch = paths.view(self._branches, -1)
        log_probs, places = by_branch.topk(self._beam_width)
        first_places = torch.arange(0, paths.numel(), by_branch.shape[1], device=paths.device)
        places = (places + first_places[:, None]).flatten()
        parents = places // paths.shape[1]

        self._log_probs = log_probs.flatten()
        chosen = tokens.flatten()[places].long().masked_fill(self._log_probs == -math.inf, -1)
        own_rows = torch.arange(len(places), device=paths.device)
        self.tokens = torch.cat([self.tokens[parents], chosen[:, None]], 1)
        self.ancestors = torch.cat([self.ancestors[parents], own_rows[:, None]], 1)
        return torch.stack([parents, chosen], 1)
