"""When the regularizer does what."""

from dataclasses import dataclass

PERIOD = 16
EARLY_SURVEYS = 16, 64, 128, 256
SURVEY_EVERY = 512


@dataclass
class Schedule:
    """The count of steps, and what follows from it.

    Attributes:
        total_steps: The length of training.
        step: The index of the present step, -1 before the first.
    """

    total_steps: int
    step: int = -1

    def every(self, steps: int) -> bool:
        """Whether this step is a multiple of ``steps``."""
        return self.step % steps == 0

    @property
    def early(self) -> float:
        """Falls from 1 to 0 over the first third of training."""
        return max(1 - 3 * max(self.step, 0) / self.total_steps, 0.0)

    @property
    def stands_for(self) -> int:
        """For how many steps a review at this step stands, or 0 if there is none.

        Only a review draws samples, decides anything or waits for the device.
        """
        return 1 if self.step < PERIOD else PERIOD * self.every(PERIOD)

    @property
    def surveys(self) -> bool:
        """Whether the costly metrics are measured at this step."""
        return self.every(SURVEY_EVERY) or self.step in (*EARLY_SURVEYS, self.total_steps - 1)
