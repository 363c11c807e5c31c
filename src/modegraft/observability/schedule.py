"""When the regularizer does what."""

from dataclasses import dataclass

PERIOD = 16
EARLY_SURVEYS = 64, 256
SURVEY_EVERY = 1024
EARLY_RECORDS = 16, 32
RECORD_EVERY = 128
MONITOR_EVERY = 64


@dataclass
class Schedule:
    """The count of steps, and what follows from it.

    Attributes:
        total_steps: The length of training.
        monitors: Whether measuring is all that is asked for, and so is done more often.
        step: The index of the present step, -1 before the first.
    """

    total_steps: int
    monitors: bool = False
    step: int = -1

    def every(self, steps: int) -> bool:
        """Whether this step is a multiple of ``steps``."""
        return self.step % steps == 0

    @property
    def early(self) -> float:
        """Falls from 1 to 0 over the first third of training."""
        return max(1 - 3 * max(self.step, 0) / self.total_steps, 0.0)

    @property
    def reviews(self) -> bool:
        """Whether this step may draw samples, decide which terms apply, and wait for the device."""
        return self.step < PERIOD or self.every(PERIOD)

    @property
    def surveys(self) -> bool:
        """Whether the costly metrics are measured at this step."""
        period = MONITOR_EVERY if self.monitors else SURVEY_EVERY
        return self.every(period) or self.step in EARLY_SURVEYS or self.step == self.total_steps - 1

    @property
    def records(self) -> bool:
        """Whether this step's metrics are kept for the report."""
        return self.surveys or self.every(RECORD_EVERY) or self.step in EARLY_RECORDS
