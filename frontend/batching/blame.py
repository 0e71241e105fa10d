"""Which request broke a step? Nobody can tell at once, so each one's record is kept until it is plain.

One failure proves nothing: all go on together. A second one soon after makes them suspects, and each is then tried
alone while the others wait. A suspect that fails alone twice is guilty. Twice, since a worker may be lost for other
reasons at any moment; and a worker that was killed is weaker evidence still.
"""

from dataclasses import dataclass

_STRIKES_TO_SUSPECT = 2
_STRIKES_TO_CONVICT = 4
_FIRST_STEPS_TO_CLEAR = 8


@dataclass
class Record:
    strikes: float = 0
    _good_steps: int = 0
    _steps_to_clear: int = _FIRST_STEPS_TO_CLEAR

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= _STRIKES_TO_SUSPECT

    @property
    def is_guilty(self) -> bool:
        return self.strikes >= _STRIKES_TO_CONVICT

    def note_failure(self, was_killed: bool = False) -> None:
        self.strikes += 0.5 if was_killed and self.is_suspect else 1
        self._good_steps = 0

    def note_progress(self) -> None:
        """Each clearing takes twice as long as the last, or a request could crash a worker every few tokens."""
        self._good_steps += 1
        if self.strikes and self._good_steps >= self._steps_to_clear:
            self.strikes, self._steps_to_clear = 0, 2 * self._steps_to_clear
