"""MLPerf's ``:::MLLOG`` events, written by the ``mlperf-logging`` package."""

import logging
import sys
from typing import Any

from clickmill import storage
from clickmill.modeling.training.plan import TrainingPlan
from clickmill.storage.store import Spec

MLLOG_FILE = "mllog.txt"


class _Appender(logging.Handler):
    """A logging handler that appends to a local or S3 file."""

    def __init__(self, location: str) -> None:
        super().__init__()
        self._location = location

    def emit(self, record: logging.LogRecord) -> None:
        storage.append(self._location, f"{record.getMessage()}\n".encode())


class MLLog:
    """Writes a run's MLPerf events, on rank 0 and only with ``train.mllog``."""

    def __init__(self, spec: Spec, plan: TrainingPlan, rank: int) -> None:
        self._spec, self._plan, self._log = spec, plan, None
        self._epoch: int | None = None
        if spec.recipe.train.mllog and rank == 0:
            spec.recipe.train.require_packages()
            from mlperf_logging.mllog.mllog import MLLogger

            logger = logging.Logger("mllog", logging.INFO)
            logger.handlers = [_Appender(spec.path(MLLOG_FILE)), logging.StreamHandler(sys.stdout)]
            self._log = MLLogger(logger, default_stack_offset=2)
        # Clearing the system's caches is left to the MLPerf submitter.
        self._write("event", "cache_clear", False)
        self._write("start", "init_start")

    def run_started(self, step: int) -> None:
        train, steps = self._plan.config, self._plan.steps
        warmup, decay = train.warmup_steps, train.decay_steps or round(train.decay_fraction * steps)
        warmup = round(train.warmup_fraction * steps) if warmup is None else warmup
        decay_start = decay and steps - decay if train.decay_start is None else train.decay_start
        settings: dict[str, Any] = {
            "seed": self._spec.recipe.seed,
            "global_batch_size": self._plan.batch_size,
            "gradient_accumulation_steps": train.micro_batches,
            "train_samples": self._plan.sampler.rows_before(self._plan.steps_per_epoch),
            "eval_samples": self._spec.manifests.features.rows["val"],
            "opt_name": train.dense_optimizer,
            "opt_base_learning_rate": train.dense_lr,
            "opt_weight_decay": train.embedding_l2,
            "opt_learning_rate_warmup_steps": warmup,
            "opt_learning_rate_decay_start_step": decay_start,
            "opt_learning_rate_decay_steps": decay,
        }
        if train.dense_optimizer == "adagrad":
            settings |= {
                "opt_adagrad_epsilon": train.epsilon,
                "opt_adagrad_initial_accumulator_value": 0,
                "opt_adagrad_learning_rate_decay": 0,
            }
        if (train.table_optimizer, train.table_lr) != (train.dense_optimizer, train.dense_lr):
            settings |= {"table_opt_name": train.table_optimizer, "table_lr": train.table_lr}
        for key, value in settings.items():
            self._write("event", key, value)
        self._write("end", "init_stop")
        self._write("start", "run_start", epoch_num=self._epochs(step))

    def training_from(self, step: int) -> None:
        if (epoch := step // self._plan.steps_per_epoch) != self._epoch:
            self._end_epoch()
            self._epoch = epoch
            self._write("start", "epoch_start", epoch_num=epoch)

    def validating(self, step: int) -> None:
        self._write("start", "eval_start", epoch_num=self._epochs(step))

    def validated(self, step: int, auc: float, conclusive: bool) -> None:
        self._write("event", "eval_accuracy", auc, epoch_num=self._epochs(step))
        self._write("end", "eval_stop", epoch_num=self._epochs(step))
        target = self._spec.recipe.train.target_auc
        if conclusive and target is not None and auc >= target:
            # MLPerf's clock stops here, before the checkpoint is written.
            self.run_stopped(step, "success")

    def run_stopped(self, step: int, status: str = "aborted") -> None:
        """End the log. MLPerf calls a run aborted if it has not reached its target."""
        self._end_epoch()
        self._write("end", "run_stop", status=status, epoch_num=self._epochs(step))
        self._log = None

    def _end_epoch(self) -> None:
        if self._epoch is not None:
            self._write("end", "epoch_stop", epoch_num=self._epoch)

    def _epochs(self, step: int) -> float:
        return step / self._plan.steps_per_epoch

    def _write(self, kind: str, key: str, value: Any = None, **metadata: Any) -> None:
        if self._log is not None:
            getattr(self._log, kind)(key, value, metadata)
