"""Several passes over few rows, without learning their labels by heart.

A second pass helps the dense layers, but lets rare ids' rows memorise. So after a rehearsal the
tables start afresh. The first epoch ends by averaging the tables over the
passes, which takes out the noise of the rows' order. The very first pass is left out of that,
because it met untrained dense layers.
"""

import torch

from clickmill.training.learner import Learner
from clickmill.training.schedule import Schedule


def make_room(learner: Learner, schedule: Schedule) -> None:
    """For the sum of the passes' tables, in host memory. Checkpoints store it."""
    if schedule.rehearsals > 1:
        for part in learner.table_parts():
            place = (part.table, part.first_row, part.first_column)
            learner.rehearsal_sums[place] = torch.zeros(part.weight.shape)


def before_step(learner: Learner, schedule: Schedule, step: int) -> None:
    passes, within = divmod(step, schedule.steps_per_epoch)
    if within or not 0 < passes <= schedule.rehearsals:
        return
    for part in learner.table_parts():
        if passes > 1 and part.rehearsal_sum is not None:
            part.rehearsal_sum.add_(part.weight.cpu())
    learner.initialise_tables()


def after_steps(learner: Learner, schedule: Schedule, steps: int) -> None:
    if steps != schedule.first_epoch_end or schedule.rehearsals < 2:
        return
    for part in learner.table_parts():
        assert part.rehearsal_sum is not None
        part.weight.copy_(part.rehearsal_sum.add_(part.weight.cpu()).div_(schedule.rehearsals))
    learner.rehearsal_sums.clear()
    learner.tables_changed()
