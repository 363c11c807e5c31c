"""When the regularizer does what."""

from dataclasses import dataclass

SURVEY_EVERY = 200
EARLY_SURVEYS = 10, 25, 50, 100
QUIET_STEPS = 16


@dataclass
class Schedule:
    """The count of steps, and what follows from it.

    Attributes:
        total_steps: The length of training.
        step: The index of the present step, -1 before the first.
        quiet: For how many steps the penalty has been 0.
        slack: Whether it was 0 when last evaluated.
        size: The latent's variance at that evaluation.
    """

    total_steps: int
    step: int = -1
    quiet: int = 0
    slack: bool = False
    size: float = 0.0

    def advance(self) -> None:
        """Begin the next step."""
        self.step += 1
        self.quiet = self.quiet + 1 if self.slack and not self.early else 0

    def every(self, steps: int) -> bool:
        """Whether this step is a multiple of ``steps``."""
        return self.step % steps == 0

    def rests(self, size: float) -> bool:
        """Whether to skip the penalty, for a latent whose variance is now ``size``.

        Hinges that have long been slack are checked only now and then, or if the latent shrinks.
        """
        return self.quiet > QUIET_STEPS and not self.every(QUIET_STEPS) and 2 * size > self.size

    @property
    def early(self) -> float:
        """Falls from 1 to 0 over the first third of training."""
        return max(1 - 3 * max(self.step, 0) / self.total_steps, 0.0)

    @property
    def surveys(self) -> bool:
        """Whether the costly metrics are measured at this step."""
        return self.every(SURVEY_EVERY) or self.step in (*EARLY_SURVEYS, self.total_steps - 1)
