"""The stages' manifests: the ``manifest.json`` that describes the output in a stage's folder.

The fields' names are those in the stored JSON. A new field needs a default, or a value from
``upgrade.manifest``, so that stored outputs still open.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from clickmill.core.hashing import fingerprint
from clickmill.metrics.counts import Metrics
from clickmill.metrics.paired import SampleRecord
from clickmill.schema.columns import Schema
from clickmill.schema.rules import DayRows, RowRule

T = TypeVar("T")
StoredSchema = Annotated[Schema, PlainValidator(Schema.from_json), PlainSerializer(Schema.to_json)]


def to_record(manifest: Any) -> dict[str, Any]:
    """A manifest as plain values, for JSON."""
    return TypeAdapter(type(manifest)).dump_python(manifest)


def from_record(kind: type[T], record: Any) -> T:
    """A manifest from plain values. Raises ``ValidationError`` for an absent or wrong field."""
    return TypeAdapter(kind).validate_python(record)


@dataclass(frozen=True)
class Source:
    """An input file, as it was when the run began."""

    #: Its stable name: an absolute path, or an address without credentials.
    path: str
    digest: str
    size: int
    mtime_ns: int
    #: Counted from 0 over the run's files.
    day: int = 0
    #: "data"; "val" or "test" for a file that is given as that split; "past" for one before
    #: ``data.last_days``, which only histories read; "join" for one of the side table ``day``.
    role: str = "data"
    #: The day that its path names, as YYYY-MM-DD.
    date: str | None = None
    #: The values of the ``key=value`` folders in its path that the recipe names as columns.
    values: dict[str, str | None] = field(default_factory=dict, hash=False)
    #: The root of the Delta table that it belongs to, if any.
    table: str | None = None
    #: If it has outliers in time: the half-open range of times outside which a row is a bad row.
    times: tuple[int, int] | None = None

    @property
    def content(self) -> str:
        """A hash of all that its rows depend on, for keys."""
        others = [each for each in (self.values, self.times) if each]
        return fingerprint([self.digest, *others]) if others else self.digest


Sources = Sequence[Source]


@dataclass(frozen=True)
class Header:
    """The fields that every stage's manifest has, beside those of its own class."""

    stage: str
    seconds: float
    #: The token of the ``--redo`` that forced this attempt.
    redo: str | None = None
    #: The ids of the outputs that it read, by stage.
    inputs: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ParsedFile:
    """An input file that has rows."""

    path: str
    digest: str
    day: int
    role: str
    rows: int
    clicks: int
    rejected: int
    #: The id of the output that holds its shards, and whether this run parsed the file.
    output: str
    parsed: bool
    #: As in ``Source``. Like the path, it is in no key, so a reused output has the first run's.
    date: str | None = None
    #: With a time column, its rows by day, oldest first.
    days: dict[str, DayRows] = field(default_factory=dict)
    #: As in ``Source``.
    times: tuple[int, int] | None = None
    #: The rows that ``data.where`` left out. If there are any, the others have other positions,
    #: and ``kept`` is a hash that changes with the set of rows that are left.
    dropped: int = 0
    kept: str = ""
    #: By side table and date, its rows and those with a match. Without times, the date is "".
    matches: dict[str, dict[str, tuple[int, int]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Shard:
    """An Arrow file with consecutive rows of one input file."""

    #: Relative to the manifest.
    path: str
    rows: int
    #: The input file, and the position of the first row in it.
    digest: str
    position: int
    #: With a time column, the first and the last time of its rows.
    times: tuple[int, int] | None = None
    #: Shards with further columns of the same rows: those of joins, and those from the past.
    added: tuple[str, ...] = ()


@dataclass(frozen=True)
class SideTable:
    """The parsed rows of one of ``data.joins``."""

    name: str
    shards: list[Shard]
    #: The shards' columns of the keys, and of the time since which a row holds.
    keys: tuple[str, ...]
    time: str | None
    #: For each column that it adds to the log's shards, its own. That is "" for ``matched``.
    columns: dict[str, str]
    #: A shard of two rows: the added columns without a match, and ``matched`` with one.
    unmatched: str


@dataclass(frozen=True)
class PreprocessManifest:
    """The parsed rows, in the order of the data."""

    schema: StoredSchema
    rows: int
    clicks: int
    rejected: int
    files: list[ParsedFile]
    shards: list[Shard]
    #: By kind, the ids of the outputs that it needs beside those of its files.
    uses: dict[str, list[str]] = field(default_factory=dict)
    #: By ``Joined.name``, the share of the rows that have a match in that side table.
    matched: dict[str, float] = field(default_factory=dict)
    #: In the order of ``schema.joined``.
    sides: list[SideTable] = field(default_factory=list)
    #: The rows that ``data.where`` left out, also those of files that have none left.
    dropped: int = 0


@dataclass(frozen=True)
class RowCounts:
    """A number of rows, and the clicks among them."""

    rows: int
    clicks: int


@dataclass(frozen=True)
class RowTimes:
    """When a run's rows happened, in microseconds since 1970."""

    #: The first and the last time of each split that has rows.
    splits: dict[str, tuple[int, int]]
    #: The days of the rows that the run may use.
    days: list[str]
    #: The rows that are younger than the label delay, and the time of the newest row of all.
    waiting: int
    newest: int


@dataclass(frozen=True)
class FeaturesManifest:
    """The splits, and the encoder that was fitted on the training rows."""

    schema: StoredSchema
    #: These three are by split: "train", "val" and "test".
    rows: dict[str, int]
    clicks: dict[str, int]
    splits: dict[str, RowRule]
    #: All training rows, also those that a warm start skips.
    window: RowCounts
    #: The rows that a model of these features has learnt, with those of its ancestors.
    trained_on: RowRule
    #: ``keep_negatives`` and ``seed``, if negatives are downsampled.
    sampling: dict[str, Any]
    #: The rows of each embedding table: sparse features, then multi-hot, then dense.
    tables: dict[str, int]
    #: The checksum of the checkpoint that training starts from.
    warm_start: str | None
    encoder_checksum: str
    #: Unlike the output's id, this is the same in any work folder.
    content: str
    #: In a warm start, the features that were missing in every row until now.
    first_values: list[str] = field(default_factory=list)
    #: None without a time column.
    times: RowTimes | None = None
    #: With weights or other labels: each label's rate, and the mean weight, in the training rows.
    base_rates: list[float] = field(default_factory=list)
    mean_weight: float = 1.0


@dataclass(frozen=True)
class TrainManifest:
    """The resulting checkpoint, and how it was trained."""

    #: Relative to the manifest, as ``profile`` is.
    checkpoint: str
    steps: int
    result_step: int
    #: Why training ended before its last step.
    stopped: str | None
    val_auc: float | None
    resumed_from_step: int
    batch_size: int
    rehearsals: int
    world_size: int
    device: str
    backend: str
    precision: str
    compiled: bool
    #: The sharding plan, not the training plan: where each table was placed.
    plan: list[dict[str, Any]]
    rows_trained: int
    train_seconds: float
    data_wait_seconds: float
    profile: str | None
    #: The back end that held the tables, as in ``train.tables``.
    tables: str
    #: Filled in by the launcher.
    restarts: int = 0
    #: As in ``EvaluateManifest``, measured by the job's ranks. None without held-out rows.
    val: Metrics | None = None
    test: Metrics | None = None
    curves: dict[str, Any] | None = None


@dataclass(frozen=True)
class CheckpointCheck:
    """How far the stored checkpoint's probabilities lie from those of training's ranks."""

    rows: int
    of_rows: int
    max_difference: float
    mean_difference: float


@dataclass(frozen=True)
class EvaluateManifest:
    """The trained model's metrics, and its ROC and calibration curves on the test rows."""

    val: Metrics
    test: Metrics
    curves: dict[str, Any]
    #: None if the check failed for a custom model, whose checkpoint then scored all rows.
    check: CheckpointCheck | None = None


@dataclass(frozen=True)
class QuantizeManifest:
    """The chosen precisions, and what they cost. Without rows for the gate, the costs are None."""

    #: The precision of all tables, or "mixed".
    precision: str
    tables: dict[str, str]
    dense_precision: str
    summary: str
    val: Metrics | None
    auc_loss: float | None
    calibration_shift: float | None
    table_bytes: int
    fp32_table_bytes: int
    #: What the search measured, if there was one.
    candidates: list[dict[str, Any]]
    #: What ``val`` and the costs were estimated from, unless the gate scored all rows.
    sample: SampleRecord | None = None


@dataclass(frozen=True)
class DataFile:
    """An input file of the run that made an export."""

    digest: str
    rows: int
    #: As in ``Source``.
    role: str = "data"
    date: str | None = None


@dataclass(frozen=True)
class CalibrationShift:
    """A label's calibration on validation rows, before and after the model caught up."""

    label: str
    before: float
    after: float
    rows: int
    clicks: int


@dataclass(frozen=True)
class ExportManifest:
    """The exported files, their parity, and what promotion needs to know of the model."""

    files: list[str]
    model_bytes: int
    formats: dict[str, dict[str, Any]]
    #: The largest distance from the quantized model's scores, and its mean one from training's.
    max_difference: float
    drift: float
    schema: StoredSchema
    trained_on: RowRule
    #: These two are empty in an export that was made outside a run.
    test: Metrics | None = None
    data: list[DataFile] = field(default_factory=list)
    #: As in ``RowTimes``.
    newest_time: int | None = None
    #: How many held-out rows the model learnt after it was measured. ``test`` is from before that.
    caught_up_rows: int = 0
    #: What catching up did to each label's calibration.
    catch_up_shifts: list[CalibrationShift] = field(default_factory=list)
    #: What ``test`` was estimated from, unless all test rows were scored.
    sample: SampleRecord | None = None
