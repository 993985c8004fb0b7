"""Stops a draft that loses against plain decoding, and tries it again now and then."""

# A trial of drafting lasts at least this many rounds, and ends once it has lost a plain round's time.
TRIAL_ROUNDS = 6
# Past gains excuse at most this many plain rounds of later losses.
MAX_CREDIT_ROUNDS = 4
# A pause is long enough that failed trials take this share of the time.
TRIAL_SHARE = 0.01
LONGEST_PAUSE_ROUNDS = 500


class Pausing:
    """All its times and gains are counted in rounds of plain decoding."""

    def __init__(self) -> None:
        self.is_on_trial = False  # drafting has been paused, and has not yet shown that it pays
        self._left = 0.0  # of the pause
        self._credit = 0.0  # what drafting has gained
        self._reading = 0.0  # what the draft has spent on prompts since it last paid
        self._tried = 0  # rounds

    @property
    def is_paused(self) -> bool:
        return self._left > 0

    def count_down(self, rounds: float) -> None:
        self._left -= rounds

    def judge(self, gain: float, reading: float) -> None:
        """Takes what a round of drafting gained on plain decoding, and pauses if the draft has been losing.

        `reading` is the draft's time on prompts. That is paid only once, so it lengthens a pause but never causes one.
        """
        self._credit = min(MAX_CREDIT_ROUNDS, self._credit + gain)
        self._reading += reading
        self._tried += 1
        if self._tried < TRIAL_ROUNDS:
            return
        if self._credit > 0:
            self._reading = 0.0
            self.is_on_trial = False
        elif self._credit < -1 or (self.is_on_trial and self._tried >= 4 * TRIAL_ROUNDS):
            self._pause()

    def _pause(self) -> None:
        lost = self._reading - self._credit
        self._left = min(LONGEST_PAUSE_ROUNDS, max(TRIAL_ROUNDS, lost / TRIAL_SHARE))
        self._credit = 0.0
        self._reading = 0.0
        self._tried = 0
        self.is_on_trial = True
