"""Plug-ins as a user writes them. They check all that the docs promise of `saguaro.extend`."""

from saguaro.extend import Branch, Drafter, Guess, Outcome, Planner, Speculation


class Counter(Drafter):
    """Guesses that the text counts upwards. It keeps state by context and by branch, as a model would."""

    def __init__(self):
        self.lines, self.grown, self.read = {}, {}, {}

    def open(self, context):
        assert context.verified == len(context.tokens)
        self.lines[context], self.grown[context], self.read[context] = list(context.tokens), {}, 0

    def close(self, context):
        del self.lines[context], self.grown[context], self.read[context]

    def adopt(self, branch):
        context = branch.context
        assert isinstance(branch, Branch)
        assert context.tokens == self.lines[context][: branch.fork] + branch.tail == branch.tokens
        assert branch.fork <= context.verified <= len(context.tokens)
        self.lines[context], self.grown[context], self.read[context] = list(context.tokens), {}, context.verified

    def held_pages(self):
        return len(self.lines)

    def backlog(self, context):
        return context.verified - self.read[context]

    def catch_up(self, context, tokens):
        self.read[context] += tokens
        return True

    def guess(self, branches):
        return [self.guess_one(branch) for branch in branches]

    def guess_one(self, branch):
        context, tokens = branch.context, branch.tokens
        assert tokens == self.lines[context][: branch.fork] + branch.tail
        # A branch comes back as the same object, one guess longer.
        earlier = self.grown[context].setdefault(branch, [])
        assert [guess.token for guess in branch.guesses] == earlier
        token = (tokens[-1] + 1) % 200
        earlier.append(token)
        return Guess(token, [token, 200, 201], [9.0, 1.0, 0.0])


class Thorough(Planner):
    """Caches only the outcome in which everything is accepted."""

    def __init__(self):
        self.planned = []

    def plan(self, speculation, budget):
        assert isinstance(speculation, Speculation)
        assert budget >= 1
        assert len(speculation.guesses) == len(speculation.tokens) + 1
        assert all(list(guess.scores) == sorted(guess.scores, reverse=True) for guess in speculation.guesses)
        assert all(token not in speculation.rivals(k) for k, token in enumerate(speculation.tokens))
        self.planned.append(speculation)
        accepted = len(speculation.tokens)
        return [Outcome(accepted, speculation.rivals(accepted)[0])]

    def observe(self, speculation, outcome):
        assert any(speculation is earlier for earlier in self.planned)
        assert 0 <= outcome.accepted <= len(speculation.tokens)

    def fan_outs(self, lookahead, budget):
        return [0] * lookahead + [1]
