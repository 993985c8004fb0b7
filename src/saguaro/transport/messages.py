"""All that travels between the engine and a speculator in another thread, process or host.

The speculator starts with `Ready`. The engine sends `Open` and `Close` as sequences come and go. In a round it sends
`Propose`, and gets `Proposed`. The protocol has these classes' tags and their fields' names; see protocol.py.
"""

import msgspec

from saguaro.models.aux_states import NO_AUX_LAYERS, AuxLayers
from saguaro.speculation.config import DraftParams, SearchSpace
from saguaro.speculation.messages import DraftRequest, DraftStep, Open, Report, States
from saguaro.speculation.proposal import Proposal


class Close(msgspec.Struct, tag=True):
    sequence: int


class Propose(msgspec.Struct, tag=True):
    round: int  # the reply repeats it, so that a stale one can be dropped
    requests: list[DraftRequest]
    params: DraftParams
    other_rows: int  # of the coming pass, beside the proposals' nodes
    states: list[States] = []


class Proposed(msgspec.Struct, tag=True):
    round: int
    proposals: list[Proposal]  # one for each request
    report: Report
    held_pages: int = 0
    wanted_states: dict[int, int] = {}  # by sequence, the first position whose state it lacks


class Closed(msgspec.Struct, tag=True):
    held_pages: int


class Ready(msgspec.Struct, tag=True):
    steps: list[DraftStep]  # of its warm-up, from which the engine sets the first deadlines
    search_space: SearchSpace
    aux_layers: AuxLayers = NO_AUX_LAYERS


class Failed(msgspec.Struct, tag=True):
    reason: str


ToSpeculator = Open | Close | Propose
FromSpeculator = Proposed | Closed | Ready | Failed
