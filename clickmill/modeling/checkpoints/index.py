"""A checkpoint's index, ``checkpoint.json``: its settings, its progress and its files' checksums.

The index is written last, so a folder without one is not a checkpoint.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from clickmill import storage
from clickmill.config.file_form import confirmations, label_meaning
from clickmill.config.recipe import Recipe
from clickmill.config.section import changed_settings
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.hashing import fingerprint
from clickmill.data.files.partitions import values_named
from clickmill.data.sources.digests import rewritten_folders
from clickmill.formats import upgrade
from clickmill.formats.manifests import Source, from_record
from clickmill.schema.columns import Schema
from clickmill.schema.derived import Past

FORMAT_VERSION = 3
#: Raise this when the same data and settings would now train another model.
TRAINING_VERSION = 1
INDEX_FILE = "checkpoint.json"
DENSE_FILE = "dense.safetensors"

#: The settings that cannot change the weights: they serve metrics and scoring, or decide whether
#: a file is refused.
NOT_LEARNT = (
    *("data.id_column", "data.group", "data.segments"),
    *("data.optional_columns", "data.max_bad_rows"),
)
#: The settings that decide each split's rows and weights. ``Index.training`` covers their effect.
_ROW_SETTINGS = (
    *("data.exclude", "data.last_days", "data.split", "data.val_fraction", "data.test_fraction"),
    *("data.val_days", "data.test_days", "data.max_val_rows", "data.max_test_rows"),
    "data.logged_negatives",
)


@dataclass(frozen=True)
class Chunk:
    """A rectangle of one table, in a file of its own."""

    table: str
    rows: tuple[int, int]
    columns: tuple[int, int]
    file: str
    checksum: str
    #: The checksum of the fp32 weights alone, so that scoring need not read the optimizer's state.
    weight_checksum: str | None = None


@dataclass(frozen=True)
class StoredPlan:
    """The choices that fix a training's steps and its result. A resumed run keeps them."""

    #: 0: the checkpoint does not say, and it follows from the rows and the rehearsals.
    batch_size: int
    rehearsals: int
    #: Whether a validation within an epoch can be the best one, or is only reported.
    best_within_epochs: bool


@dataclass(frozen=True)
class Index:
    """What a checkpoint holds, and what it was trained on."""

    #: A hash of the files, the splits, the encoder, the warm start, and the seed, ``[model]`` and
    #: ``[train]`` of ``recipe``. It lacks how the files are read, which is in ``input_settings``.
    training: str
    #: The seed and each section's ``keyed()``, as they were stored. Read it through ``settings``.
    recipe: dict[str, Any]
    schema: dict[str, Any]
    tables: dict[str, int]
    #: The rows that this model and its ancestors learnt, and their files' digests by path.
    trained_on: dict[str, Any]
    sources: dict[str, str]
    #: The step and the validation history. Schedule, data order and randomness follow from them.
    progress: dict[str, Any]
    #: Checksums of the files that are not chunks.
    files: dict[str, str]
    chunks: tuple[Chunk, ...]
    #: Tables are int8, and there is no optimizer state.
    compact: bool = False
    plan: StoredPlan | None = None
    #: The hash of the index as it is stored, which identifies the checkpoint in a warm start's
    #: keys. ``read_index`` fills it in.
    checksum: str = field(default="", compare=False)

    @property
    def checksums(self) -> dict[str, str]:
        """The checksum of every file, by name."""
        return self.files | {chunk.file: chunk.checksum for chunk in self.chunks}

    def settings(self, section: str) -> dict[str, Any]:
        """A section of the stored recipe, with the default of each setting that it lacks."""
        return getattr(Recipe(), section).with_defaults(self.recipe[section])

    def differences(self, other: "Index", *sections: str) -> list[str]:
        """The dotted names of the settings in these sections that the other index has otherwise."""
        return [
            f"{section}.{key}"
            for section in sections
            for key in changed_settings(self.settings(section), other.settings(section))
        ]

    @property
    def input_settings(self) -> dict[str, Any]:
        """The settings that turn a file's rows into labels and model inputs, each in one spelling.

        A new ``[data]`` setting is among them, unless ``NOT_LEARNT`` or ``_ROW_SETTINGS`` names it.
        """
        data, schema = self.settings("data"), Schema.from_json(self.schema)
        data |= confirmations(data)
        past = schema.past or Past()
        settings = {f"data.{key}": value for key, value in data.items()} | {
            "data.paths": self._partition_values(schema),
            "data.positive": label_meaning(data["positive"]),
            # The schema has what the recipe may leave open: Criteo's columns, and the id rule.
            **{f"data.{key}": _in_order(value) for key, value in schema.data_settings().items()},
            "data.label": data["label"],
            "data.id_rule": schema.id_rule,
            "data.timezone": schema.clock.timezone if schema.clock else "UTC",
            # The encoder's tensors do not say which column a table belongs to.
            "features.calendar": [*schema.calendar.values()],
            "features.shared_tables": self.settings("features")["shared_tables"],
            "features.histories": [*past.histories],
            "features.click_rates": [*past.click_rates],
            "data.label_delay_hours": past.delay_hours,
        }
        left_out = (*NOT_LEARNT, *_ROW_SETTINGS)
        return {key: value for key, value in settings.items() if key not in left_out}

    def _partition_values(self, schema: Schema) -> list[str]:
        """A hash for each file that may take a learnt column from a ``key=value`` folder."""
        for_metrics = (schema.group, *schema.segments)
        columns = [column.name for column in schema.columns if column not in for_metrics]
        columns.append(self.recipe["data"]["label"])
        found = ((digest, values_named(path, columns)) for path, digest in self.sources.items())
        return sorted({fingerprint([digest, values]) for digest, values in found if values})


def _in_order(value: Any) -> Any:
    """A setting's value in a form whose hash and comparison depend on the order of its keys."""
    return [*value.items()] if isinstance(value, dict) else value


def write_index(folder: str, index: Index) -> None:
    """Write the index, which completes the checkpoint. Store every other file first."""
    record = asdict(index)
    del record["checksum"]
    header = {"format_version": _version_needed(index), "checksum": fingerprint(record)}
    storage.write_json(storage.join(folder, INDEX_FILE), header | record)


def _version_needed(index: Index) -> int:
    """The oldest format that holds the checkpoint. A release that would misread it refuses it."""
    schema, data = Schema.from_json(upgrade.schema(index.schema)), index.recipe.get("data", {})
    since_3: list[Any] = [schema.past, schema.position, schema.layout.with_layers]
    since_3 += [data.get("joins"), data.get("where")]
    since_3.append("attention" in index.recipe.get("features", {}).get("pooling", {}).values())
    return 3 if any(since_3) else 2


def is_checkpoint(folder: str) -> bool:
    """Whether the folder holds a complete checkpoint."""
    return storage.exists(storage.join(folder, INDEX_FILE))


def read_index(folder: str) -> Index:
    """A checkpoint's index, verified against its checksum."""
    location = storage.join(folder, INDEX_FILE)
    if not is_checkpoint(folder):
        if storage.exists(storage.join(folder, DENSE_FILE)):
            raise DamagedError.missing(location)
        raise UserError(
            f"{folder} is not a checkpoint: it has no {INDEX_FILE}. Give the folder that holds it."
        )
    record = storage.read_versioned(location, FORMAT_VERSION)
    del record["format_version"]
    if (checksum := record.pop("checksum", None)) != fingerprint(record):
        raise DamagedError(f"{location} does not match its checksum.", location)
    return from_record(Index, upgrade.checkpoint_index(record) | {"checksum": checksum})


def verify_checkpoint(folder: str) -> None:
    """Verify every file of a local checkpoint."""
    for name, checksum in read_index(folder).checksums.items():
        if not storage.exists(location := storage.join(folder, name)):
            raise DamagedError.missing(location)
        if storage.digest(location) != checksum:
            raise DamagedError.at(location)


def corrected_files(index: Index, sources: Sequence[Source]) -> list[str]:
    """The files that the checkpoint or its ancestors learnt from, and that have changed since."""
    return [s.path for s in sources if index.sources.get(s.path, s.digest) != s.digest]


def rewritten_files(index: Index, sources: Sequence[Source]) -> list[Source]:
    """A Delta table's files that may hold the rows of a learnt file, which it has since removed."""
    present = {source.digest for source in sources}
    gone = (path for path, digest in index.sources.items() if digest not in present)
    folders = rewritten_folders(gone, sources)
    return [source for source in sources if source.table and source.path.startswith(folders)]


def training_settings(recipe: Recipe) -> Any:
    """The settings that decide the weights, given the rows and the encoder."""
    return [recipe.seed, recipe.model.keyed(), recipe.train.keyed(), warm_start_checksum(recipe)]


def warm_start_checksum(recipe: Recipe) -> str | None:
    """The checksum of the warm start's checkpoint, which enters keys in place of its address."""
    folder = recipe.train.warm_start
    return None if folder is None else read_index(folder).checksum
