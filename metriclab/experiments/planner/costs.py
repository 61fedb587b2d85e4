"""How long a run takes, from how much of each kind of work it has and what each costs."""

from dataclasses import dataclass

_START_AND_END = 0.8  # seconds: Lightning's set-up, the run's files and the process's exit
_PAIR = 4e-9  # seconds that exact scoring takes for a pair of rows
_HEAD_TRIALS = 8  # scorings of the validation rows before the first step


@dataclass(frozen=True)
class Workload:
    """Numbers of rows."""

    train: int
    val: int
    test: int  # queries and gallery, if they are scored
    head_fit: int = 0
    validations: int = 1


@dataclass(frozen=True)
class Costs:
    """Seconds for one row, or for one step."""

    cache_train: float  # computing, once, what the fixed part of the network gives for a training row
    cache_held_out: float
    embed_train: float  # a pass through the rest of the network
    embed_held_out: float
    step: float
    model: float = 0.0  # building the model, and also storing it

    def before_training(self, work: Workload) -> float:
        """The cache, the baseline and the head's start."""
        held_out = (work.val + work.test) * (self.cache_held_out + self.embed_held_out)
        trained_on = work.train * self.cache_train + work.head_fit * self.embed_train
        return self.model + held_out + trained_on + _HEAD_TRIALS * _PAIR * work.val**2

    def validation(self, work: Workload) -> float:
        return work.val * self.embed_held_out + _PAIR * work.val**2

    def after_training(self, work: Workload) -> float:
        scoring = work.test * self.embed_held_out + 3 * _PAIR * work.test**2
        return scoring + self.model + _START_AND_END

    def total(self, work: Workload, steps: int) -> float:
        training = steps * self.step + work.validations * self.validation(work)
        return self.before_training(work) + training + self.after_training(work)

    def steps_within(self, work: Workload, seconds: float) -> int:
        """Below zero if even the rest of the run does not fit."""
        return int((seconds - self.total(work, 0)) // self.step)
