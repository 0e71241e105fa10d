"""How far to guess. A guess is worth making if its chance of standing beats what the same time yields otherwise.

All of it is learnt while serving, since it depends on the two models, the CPU and the text.
"""

import bisect
import math

# A guess's kind is whether it is sampled, and between which of these the draft's own probability for it lies.
_BOUNDS = [math.log(each) for each in (0.05, 0.15, 0.3, 0.5, 0.7, 0.9)]
_FIRST_CHANCES = 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9
_FIRST_TRIALS = 4  # that a first estimate counts as
_FIRST_ROW_SHARE = 0.05  # of a step's time, for one more row
_MEMORY = 200  # observations, after which the old ones fade
_PASSES_BETWEEN_TRIALS = 100  # a draft that does not pay is tried again after the time of so many


class Mean:
    def __init__(self, first: float = 0.0, weight: float = 0) -> None:
        self.value, self._weight = first, weight

    def add(self, value: float) -> None:
        self._weight = min(self._weight + 1, _MEMORY)
        self.value += (value - self.value) / self._weight

    def add_seconds(self, seconds: float) -> None:
        """One stall must not count for long."""
        self.add(min(seconds, 2 * self.value) if self._weight else seconds)


class Chances:
    def __init__(self) -> None:
        self.usual = Mean(0.6, _FIRST_TRIALS)
        self._kinds = [[Mean(each, _FIRST_TRIALS) for each in _FIRST_CHANCES] for _ in (False, True)]

    def kind(self, is_sampled: bool, logprob: float) -> Mean:
        return self._kinds[is_sampled][bisect.bisect(_BOUNDS, logprob)]

    def record(self, kind: Mean, stood: bool) -> None:
        kind.add(stood)
        self.usual.add(stood)


class Costs:
    """Of the steps with one number of sequences."""

    def __init__(self, sequences: int) -> None:
        self.pass_seconds = Mean()  # of the draft
        self._sequences = sequences
        # For least squares, of a step's seconds over its draft rows: their means, a variance and a covariance.
        self._rows, self._seconds, self._spread, self._product = Mean(), Mean(), Mean(1, _FIRST_TRIALS), Mean()
        self._gain = Mean(0, _FIRST_TRIALS)  # accepted tokens in a step
        self._drafting = Mean(0, _FIRST_TRIALS)  # the draft's seconds in a step
        self._seconds_untried = 0.0

    @property
    def row_seconds(self) -> float:
        return max(self._product.value / self._spread.value, _FIRST_ROW_SHARE / 4 * self._seconds.value)

    @property
    def rate(self) -> float:
        """Tokens in a second, as things have gone or without drafts, whichever is more."""
        plain = max(self._seconds.value - self._rows.value * self.row_seconds, self._seconds.value / 4)
        drafted = (self._sequences + self._gain.value) / (self._seconds.value + self._drafting.value)
        return max(self._sequences / plain, drafted)

    def is_worth_a_pass(self, tokens: float, rows: int) -> bool:
        """`tokens` is what it is expected to gain."""
        if not self._seconds.value:
            return False
        is_due = self._seconds_untried >= _PASSES_BETWEEN_TRIALS * self.pass_seconds.value
        return is_due or tokens > self.rate * (self.pass_seconds.value + rows * self.row_seconds)

    def is_worth_a_row(self, chance: float) -> bool:
        return chance > self.rate * self.row_seconds

    def record_pass(self, seconds: float) -> None:
        self.pass_seconds.add_seconds(seconds)
        self._seconds_untried = 0

    def record_step(self, rows: int, seconds: float, passes: int, accepted: int) -> None:
        if self._seconds.value:
            more, longer = rows - self._rows.value, min(seconds - self._seconds.value, self._seconds.value)
            if more:
                self._spread.add(more * more)
                self._product.add(more * longer)
        else:
            self._product = Mean(_FIRST_ROW_SHARE * seconds, _FIRST_TRIALS)
        self._rows.add(rows)
        self._seconds.add_seconds(seconds)
        self._gain.add(accepted)
        self._drafting.add(passes * self.pass_seconds.value)
        self._seconds_untried += seconds
