"""The recipe's ``[train]`` section."""

from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from clickmill.config.section import Section
from clickmill.core.errors import UserError

Sharding = Literal["table_wise", "row_wise", "table_row_wise", "column_wise", "data_parallel"]
BackendName = Literal["local", "torchrec"]

#: The planner may choose among these, because they all learn the same model.
PLANNED_SHARDINGS = ("table_wise", "row_wise", "table_row_wise")


class TrainConfig(Section):
    """How the model is trained."""

    most_changed = ("epochs", "table_lr", "dense_lr", "batch_size", "warm_start")
    # In place of warm_start, the checkpoint's content enters the key. catch_up adds stages, and
    # changes none of those that measure the model.
    unkeyed = frozenset(
        {"checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "background_checkpoints"}
        | {"tables", "host_tables", "dense_sharding", "tensor_parallel", "sequence_parallel"}
        | {"resume_from", "warm_start", "catch_up", "compile", "profile_steps", "mllog"}
    )

    epochs: int = Field(default=1, ge=1)
    """Passes over the training rows."""
    rehearsals: int | None = Field(default=None, ge=0)
    """Passes before the epochs, after each of which the tables start afresh. A warm start has none.
    Default: up to 3 on few rows, unless you set the batch size or the steps of an epoch, the
    warm-up or the decay."""
    batch_size: int | None = Field(default=None, ge=1)
    """Rows per step, over all ranks. Default: chosen from the number of rows."""
    max_steps_per_epoch: int | None = Field(default=None, ge=1)
    """End each epoch after this many steps."""
    drop_last: bool = False
    """Skip an epoch's last batch if it is short."""
    shuffle: bool = True
    """Shuffle the rows anew in each epoch."""
    micro_batches: int = Field(default=1, ge=1)
    """Accumulate a step's dense gradients over this many parts of its batch. The tables are updated
    after each part."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Arithmetic of the dense layers. auto: bf16 where the hardware has it."""
    tf32: bool = False
    """On CUDA, multiply fp32 matrices in TF32."""
    deterministic: bool = False
    """On CUDA, use slower kernels that give the same bits in every run. A CPU always does."""
    table_optimizer: Literal["rowwise_adagrad", "adagrad", "sgd"] = "rowwise_adagrad"
    """Optimizer of the tables, fused into backward."""
    table_lr: float = Field(default=0.2, gt=0)
    """Learning rate of the tables."""
    table_damping: float = Field(default=0.025, ge=0)
    """Over the batch size, this is added to the tables' Adagrad epsilon, so that a rare id takes
    small steps."""
    dense_optimizer: Literal["adam", "adagrad", "sgd"] = "adam"
    """Optimizer of the dense layers."""
    dense_lr: float = Field(default=0.001, gt=0)
    """Learning rate of the dense layers."""
    epsilon: float = Field(default=1e-8, gt=0)
    """Epsilon of Adagrad and Adam."""
    embedding_l2: float = Field(default=0.0, ge=0)
    """Each row's loss gains half of this times its embeddings' squared length."""
    warmup_fraction: float = Field(default=0.02, ge=0, le=1)
    """First share of the steps, when the rates rise."""
    decay_fraction: float = Field(default=0.25, ge=0, le=1)
    """Last share of the steps, when the rates fall to 0."""
    warmup_steps: int | None = Field(default=None, ge=0)
    """Steps of the warm-up, in place of warmup_fraction."""
    decay_start: int | None = Field(default=None, ge=0)
    """The step at which a decay of decay_steps begins."""
    decay_steps: int | None = Field(default=None, ge=1)
    """In place of decay_fraction: the rates fall to 0 along a parabola in this many steps, as in
    torchrec_dlrm."""
    keep_negatives: float = Field(default=1.0, gt=0, le=1)
    """Share of the non-clicks to train on. Probabilities stay calibrated."""

    label_weights: dict[str, Annotated[float, Field(gt=0)]] = Field(default={})
    """By name, the weight of other labels' losses. Default: 1."""
    validate_every: int | None = Field(default=None, ge=1)
    """Steps between validations, besides each epoch's end. Without patience or target_auc they are
    only reported, and do not change the result."""
    patience: int | None = Field(default=None, ge=1)
    """Stop after this many validations in a row without a better AUC."""
    target_auc: float | None = Field(default=None, gt=0, le=1)
    """Stop once the validation AUC reaches this."""
    keep_best: bool = True
    """The result is the model with the best validation AUC, not the last one."""

    checkpoint_every: int | None = Field(default=None, ge=1)
    """Steps between checkpoints, besides the timer."""
    checkpoint_minutes: float = Field(default=10, gt=0)
    """Minutes after which a checkpoint is due."""
    keep_checkpoints: int = Field(default=2, ge=1)
    """Recent checkpoints to keep while training, besides the best."""
    background_checkpoints: bool = True
    """Write checkpoints while training goes on, where a copy fits in memory."""
    compact_checkpoint: bool = False
    """Store the result's tables as int8, without optimizer state."""
    resume_from: str | None = None
    """Folder or MLflow URI of a checkpoint of this same training, to go on from."""
    warm_start: str | None = None
    """Folder or MLflow URI of a checkpoint whose weights to start from."""
    only_new_rows: bool = True
    """In a warm start, skip the rows that the checkpoint learnt from."""
    catch_up: bool = False
    """Once the model is measured, also learn the validation and test rows, and ship that model. The
    files of data.val_paths and data.test_paths are never learnt."""

    tables: Literal["auto", "local", "torchrec"] = "auto"
    """What holds the embedding tables. local: plain torch, on one rank. auto: local for one CPU
    rank, and for one GPU that FBGEMM cannot use; otherwise torchrec."""
    sharding: dict[str, Sharding] = Field(default={})
    """Sharding type by table name, or "*" for all. Default: the planner chooses."""
    dense_sharding: Literal["replicated", "fsdp"] = "replicated"
    """fsdp: each rank keeps a part of the dense layers."""
    tensor_parallel: int = Field(default=1, ge=1)
    """With fsdp, groups of this many ranks split each layer's work."""
    sequence_parallel: bool = False
    """Those groups also split the tokens (transformer)."""
    compile: Literal["auto", "always", "never"] = "auto"
    """torch.compile the dense layers. auto: if the run is long enough to repay it."""
    host_tables: list[str] = Field(default=[])
    """Tables to keep in host memory behind a GPU cache (CUDA only)."""
    collectives: Literal["fp32", "fp16", "bf16"] = "fp32"
    """Precision of embeddings between ranks (16 bits: CUDA only)."""
    profile_steps: int = Field(default=0, ge=0)
    """Record a profiler trace of this many steps."""
    mllog: bool = False
    """Write MLPerf's :::MLLOG events to mllog.txt in the train folder."""

    @model_validator(mode="after")
    def _settings_fit_together(self) -> Self:
        by_fractions = self.warmup_steps is None and self.decay_steps is None
        if by_fractions and self.warmup_fraction + self.decay_fraction > 1:
            raise ValueError("warmup_fraction and decay_fraction overlap; lower one of them")
        if (self.decay_start is None) != (self.decay_steps is None):
            raise ValueError("decay_start and decay_steps go together; set both or neither")
        if self.tensor_parallel > 1 and self.dense_sharding != "fsdp":
            raise ValueError('tensor_parallel needs dense_sharding = "fsdp"')
        if self.sequence_parallel and self.tensor_parallel == 1:
            raise ValueError("sequence_parallel needs a tensor_parallel of 2 or more")
        return self

    def table_state_values(self, width: int) -> int:
        """How many values the tables' optimizer keeps for an embedding of that width."""
        return {"sgd": 0, "rowwise_adagrad": 1, "adagrad": width}[self.table_optimizer]

    def sharding_of(self, table: str) -> Sharding | None:
        """The sharding type that the recipe gives a table, if any."""
        return self.sharding.get(table, self.sharding.get("*"))

    def require_packages(self) -> None:
        """Raise unless the optional packages that these settings need are installed."""
        if self.mllog and find_spec("mlperf_logging") is None:
            raise UserError(
                "train.mllog needs the package mlperf-logging. Install clickmill with its mlperf "
                "extra."
            )

    def keyed(self) -> dict[str, Any]:
        """The keyed settings, with only those shardings that change what is learnt."""
        sharding = {
            table: "planned" if kind in PLANNED_SHARDINGS else kind
            for table, kind in self.sharding.items()
        }
        implied = dict.fromkeys(sharding, sharding.get("*", "planned")) | {"*": "planned"}
        explicit = {table: kind for table, kind in sharding.items() if kind != implied[table]}
        return super().keyed() | {"sharding": explicit}
