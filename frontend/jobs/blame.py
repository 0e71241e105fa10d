"""Find the request that breaks a step, by counting the failed steps that each one was in.

After one failure, all requests go on together. A second soon after makes them suspects, and each then runs alone while
the others wait. A suspect that fails alone twice is the cause. Once is not enough, since a worker can be lost for other
reasons. A loss to SIGKILL counts as half a failure, since the OOM killer or an operator may have sent it.
"""

from dataclasses import dataclass

_FAILURES_TO_SUSPECT = 2
_FAILURES_TO_BLAME = 4
_FIRST_STEPS_TO_CLEAR = 8


@dataclass
class FailureRecord:
    failures: float = 0
    _good_steps: int = 0
    _steps_to_clear: int = _FIRST_STEPS_TO_CLEAR

    @property
    def is_suspect(self) -> bool:
        return self.failures >= _FAILURES_TO_SUSPECT

    @property
    def is_to_blame(self) -> bool:
        return self.failures >= _FAILURES_TO_BLAME

    def note_failure(self, was_killed: bool = False) -> None:
        self.failures += 0.5 if was_killed and self.is_suspect else 1
        self._good_steps = 0

    def note_progress(self) -> None:
        """Each clearing takes twice as long as the last, or a request could crash a worker every few tokens."""
        self._good_steps += 1
        if self.failures and self._good_steps >= self._steps_to_clear:
            self.failures, self._steps_to_clear = 0, 2 * self._steps_to_clear
