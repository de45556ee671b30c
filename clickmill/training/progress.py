"""How far training has come, and what validation says about going on."""

from dataclasses import dataclass, replace
from typing import Self

from clickmill.training.config import TrainConfig


@dataclass(frozen=True)
class Progress:
    step: int = 0
    #: Whether every training row has been learnt at least once.
    whole_epoch: bool = False
    last_auc: float | None = None
    best_step: int | None = None
    best_auc: float | None = None
    #: Validations in a row that did not beat the best.
    misses: int = 0
    #: Why training ended before its last step.
    stopped: str | None = None

    def validated(self, auc: float, config: TrainConfig) -> Self:
        if self.best_auc is None or auc > self.best_auc:
            after = replace(self, last_auc=auc, best_step=self.step, best_auc=auc, misses=0)
        else:
            after = replace(self, last_auc=auc, misses=self.misses + 1)
        if config.target_auc is not None and auc >= config.target_auc:
            return replace(after, stopped=f"validation AUC reached {config.target_auc:g}")
        if config.patience is not None and after.misses >= config.patience:
            return replace(after, stopped=f"no better AUC in {after.misses} validation(s)")
        return after

    def result_step(self, config: TrainConfig) -> int:
        """The step whose checkpoint would be the result, if training ended here."""
        return self.best_step if config.keep_best and self.best_step else self.step
