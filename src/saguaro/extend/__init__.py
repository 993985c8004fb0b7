"""The classes for writing a drafter, a backup or a planner. docs/extending.md shows how."""

from saguaro.extend.drafter import Branch, Drafter
from saguaro.sampling.coupling import Guess
from saguaro.speculation.planners.chain import Outcome, Planner, Speculation

__all__ = ["Branch", "Drafter", "Guess", "Outcome", "Planner", "Speculation"]
