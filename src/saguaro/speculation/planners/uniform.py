"""The paper's baseline: as many bonus tokens at each accepted length."""

from saguaro.speculation.planners.chain import Outcome, Planner, Speculation, top_rivals


class UniformPlanner(Planner):
    def plan(self, speculation: Speculation, budget: int) -> list[Outcome]:
        return top_rivals(speculation, self.fan_outs(len(speculation.tokens), budget))
