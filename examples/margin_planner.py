"""A planner of your own. From the repository's root:

saguaro generate MODEL "Hello" --draft DRAFT --mode ssd --fan-out examples.margin_planner:MarginPlanner
saguaro bench MODEL --draft DRAFT --variant mode=ssd,fan_out=examples.margin_planner:MarginPlanner
"""

from saguaro.extend import Outcome, Planner, Speculation


class MarginPlanner(Planner):
    """Caches the bonus tokens that came closest to the draft's own best, and prefers early positions."""

    def plan(self, speculation: Speculation, budget: int) -> list[Outcome]:
        margins = {}
        for accepted, guess in enumerate(speculation.guesses):
            scores = dict(zip(guess.candidates, guess.scores, strict=True))
            for bonus in speculation.rivals(accepted):
                margins[Outcome(accepted, bonus)] = guess.scores[0] - scores[bonus] + 0.3 * accepted
        return sorted(margins, key=margins.__getitem__)[:budget]
