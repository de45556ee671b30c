"""The recipe: every setting of a run, read from TOML and from ``--set``."""

import glob
import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import Field, ValidationError, field_validator, model_validator

from clickmill.config.data import FEATURE_KEYS, DataConfig
from clickmill.config.export import ExportConfig, QuantizeConfig
from clickmill.config.features import FeaturesConfig
from clickmill.config.file_form import FORM_KEYS, with_written_decimal
from clickmill.config.launch import LaunchConfig
from clickmill.config.model import HEAD_SIZE, ModelConfig, anchor_import_path, read_source
from clickmill.config.operations import (
    ChecksConfig,
    PromotionConfig,
    RetentionConfig,
    ScheduleConfig,
)
from clickmill.config.row_choice import PATH_KEYS
from clickmill.config.section import Section
from clickmill.config.sweep import SweepConfig
from clickmill.config.train import PLANNED_SHARDINGS, TrainConfig
from clickmill.core.errors import UserError
from clickmill.schema.columns import CRITEO, Schema
from clickmill.schema.derived import Past

_LISTS = "lists or features.histories"
#: The settings on columns that describe the files to score, beside ``FORM_KEYS``.
_COLUMN_KEYS = ("list_separator", "label", "positive", "time_format", "optional_columns")
BUILT_IN = Path(__file__).parents[1] / "recipes"


class Recipe(Section):
    """Everything that a run needs to know."""

    most_changed = ("train", "model", "data", "features", "launch")

    version: int = Field(default=1, ge=1, le=1)
    """Version of the recipe format."""
    name: str = "criteo"
    """Name of the MLflow experiment and the registered model."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seed of initial weights, row order and sampling."""
    data: DataConfig = Field(default=DataConfig(), title="[data]")
    checks: ChecksConfig = Field(default=ChecksConfig(), title="[checks]")
    features: FeaturesConfig = Field(default=FeaturesConfig(), title="[features]")
    model: ModelConfig = Field(default=ModelConfig(), title="[model]")
    train: TrainConfig = Field(default=TrainConfig(), title="[train]")
    launch: LaunchConfig = Field(default=LaunchConfig(), title="[launch]")
    quantize: QuantizeConfig = Field(default=QuantizeConfig(), title="[quantize]")
    export: ExportConfig = Field(default=ExportConfig(), title="[export]")
    schedule: ScheduleConfig = Field(default=ScheduleConfig(), title="[schedule]")
    promotion: PromotionConfig = Field(default=PromotionConfig(), title="[promotion]")
    retention: RetentionConfig = Field(default=RetentionConfig(), title="[retention]")
    sweep: SweepConfig = Field(default=SweepConfig(), title="[sweep]")

    @field_validator("name")
    @classmethod
    def _fits_in_a_uri(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise ValueError(
                f"{name!r} cannot name a model; use up to 100 letters, digits, '_', '-' and '.', "
                "starting with a letter or digit"
            )
        return name

    @model_validator(mode="after")
    def _formats_hold_the_precision(self) -> Self:
        if "onnx" in self.export.formats and self.quantize.dense_precision == "bf16":
            raise ValueError(
                "export.formats has onnx, and onnxruntime cannot run quantize.dense_precision = "
                "bf16 on a CPU; choose int8 or fp32, or another format"
            )
        return self

    @model_validator(mode="after")
    def _training_suits_the_ranks(self) -> Self:
        group, ranks, model = self.train.tensor_parallel, self.launch.world_size, self.model
        if ranks % group:
            raise ValueError(
                f"train.tensor_parallel = {group} does not divide the {ranks} rank(s); "
                "change it, launch.nodes or launch.procs_per_node"
            )
        if self.train.sequence_parallel and model.kind != "transformer":
            raise ValueError(
                f"train.sequence_parallel splits a transformer's tokens, and {model.kind} has "
                "none; remove the setting"
            )
        if model.kind == "transformer" and model.transformer_width % (group * HEAD_SIZE):
            raise ValueError(
                f"train.tensor_parallel = {group} does not divide the transformer's heads; "
                f"make model.transformer_width a multiple of {group * HEAD_SIZE}"
            )
        if self.train.tables == "local" and (reason := self.needs_torchrec()):
            raise ValueError(
                f'{reason} needs TorchRec, and train.tables is "local"; change one of the two'
            )
        return self

    @model_validator(mode="after")
    def _settings_name_known_columns(self) -> Self:
        if self.features.calendar and not self.data.time:
            raise ValueError("features.calendar needs data.time, the column of event times")
        if past := self.features.past(0):
            self._check_past(past)
        if taken := {*self.columns.calendar} & {*self.data.columns.names}:
            raise ValueError(f"features.calendar adds the column {min(taken)!r}; rename yours")
        schema, shared = self.columns, self.features.shared_tables
        sharing = [*shared, *shared.values()]
        for setting, names, known, where in (
            ("train.label_weights", self.train.label_weights, schema.labels[1:], "other_labels"),
            ("features.pooling", self.features.pooling, dict(schema.multi_hot), _LISTS),
            ("features.shared_tables", sharing, schema.slots, "categories or lists"),
        ):
            if unknown := [name for name in names if name not in known]:
                raise ValueError(
                    f"{setting} names {unknown[0]!r}, which is not in data.{where}; add it there, "
                    "or remove it"
                )
        return self

    @model_validator(mode="after")
    def _attention_has_a_candidate(self) -> Self:
        for name, pooling in self.features.pooling.items():
            owner = self.features.table_owners.get(name)
            if pooling == "attention" and owner not in self.columns.sparse:
                raise ValueError(
                    f"features.pooling gives {name!r} attention, which needs a candidate: in "
                    "features.shared_tables, let the list use the table of one of data.categories, "
                    f'as in {{ {name} = "item_id" }}'
                )
        return self

    @model_validator(mode="after")
    def _position_is_no_input(self) -> Self:
        data, past = self.data, self.features.past(0) or Past()
        for role, names in (
            ("a feature", self.columns.features),
            ("a label", (data.label, *data.other_labels)),
            ("data.time", (data.time,)),
            ("a key of features.histories or click_rates", past.keys),
        ):
            if data.position and data.position in names:
                raise ValueError(
                    f"{data.position!r} is data.position, so it cannot also be {role}: scores must "
                    "not depend on it. Remove it from one of the two"
                )
        return self

    def _check_past(self, past: Past) -> None:
        own, setting = self.data.columns, "histories" if past.histories else "click_rates"
        if not self.data.time:
            raise ValueError(f"features.{setting} needs data.time, the column of event times")
        if taken := {*past.features} & {*own.names, *(each.column for each in past.conditions)}:
            raise ValueError(f"{min(taken)!r} is both a column and a derived feature; rename one")
        for history in past.histories:
            if history.of not in own.sparse:
                raise ValueError(
                    f"features.histories.{history.name} lists {history.of!r}, which is not in "
                    "data.categories; add it there"
                )
        keys = [(f"features.histories.{each.name}.by", each.by) for each in past.histories]
        for setting, name in [*keys, *(("features.click_rates", n) for n in past.click_rates)]:
            if what := self._no_key(name, past):
                raise ValueError(
                    f"{setting} names {name!r}, which is {what}; name a column with one id to a "
                    "row, such as the user"
                )

    def _no_key(self, name: str, past: Past) -> str | None:
        """What a column is, if events cannot be grouped by it."""
        data = self.data
        kinds = {f"in data.{kind.setting}": names for kind, names in data.features.items()}
        del kinds["in data.categories"]
        others = {"a label": (data.label, *data.other_labels), "data.time": (data.time,)}
        others |= {"data.weight": (data.weight,), "itself derived": past.features}
        return next((what for what, names in (kinds | others).items() if name in names), None)

    @property
    def columns(self) -> Schema:
        """The schema of a new model. Files for a trained model are read by its own schema."""
        schema, calendar = self.data.columns, tuple(sorted({*self.features.calendar}))
        schema = schema.with_past(self.features.past(self.data.label_delay_hours))
        return schema.with_clock(schema.clock and replace(schema.clock, calendar=calendar))

    def needs_torchrec(self) -> str | None:
        """The setting that rules the local back end out, if there is one."""
        train, ranks = self.train, self.launch.world_size
        if ranks > 1:
            return f"Training on {ranks} ranks (launch.nodes, launch.procs_per_node)"
        if train.host_tables:
            return "train.host_tables"
        if kinds := {*train.sharding.values()} - {*PLANNED_SHARDINGS}:
            return f"{min(kinds)} in train.sharding"
        return 'train.tables = "torchrec"' if train.tables == "torchrec" else None

    @property
    def catches_up(self) -> bool:
        """Whether ``train.catch_up`` has rows to learn. Files that are a split stay held out."""
        return self.train.catch_up and not (self.data.val_paths and self.data.test_paths)

    def changed(self, section: str, /, **settings: Any) -> Self:
        """A copy with other settings in one section. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=settings)})

    def to_toml(self) -> str:
        """Every setting that has a value, as a recipe file."""
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))


def read_values(
    source: str | None = None, data: Sequence[str] = (), settings: Sequence[str] = ()
) -> dict[str, Any]:
    """A file's or built-in recipe's values, with ``KEY=VALUE`` settings and data paths applied.

    Paths come back absolute: those in a file are relative to it, the others to the current folder.
    """
    values = _read(source) if source is not None else {}
    for setting in settings:
        apply_setting(values, setting)
    if data and isinstance(values.setdefault("data", {}), dict):
        values["data"]["paths"] = list(data)
    if isinstance(values.get("data"), dict):
        values["data"] = with_written_decimal(values["data"])
    _anchor_paths(values, Path.cwd())
    read_source(values.get("model"))
    return values


def parse_recipe(values: dict[str, Any], origin: str = "the recipe") -> Recipe:
    """Validate the values. An error names ``origin`` and each wrong key."""
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            place = ".".join(str(part) for part in problem["loc"])
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] != "value_error":
                message += f", not {problem['input']!r}"
            problems.append(f"{place}: {message}" if place else message)
        raise UserError(f"In {origin}: " + "\n  ".join(problems)) from None


def is_uri(location: str) -> bool:
    """Whether this has a scheme, as ``s3://`` and ``models:/`` do."""
    return re.match(r"[a-z][a-z0-9+.-]+:/", location, re.IGNORECASE) is not None


def form_settings(settings: Sequence[str], *others: str) -> dict[str, Any]:
    """The ``[data]`` values in ``--set`` options. Only a file's form and ``others`` are allowed."""
    keys = (*FORM_KEYS, *_COLUMN_KEYS, *others)
    allowed = [f"data.{key}" for key in keys]
    for setting in settings:
        if (key := setting.partition("=")[0].strip()) not in allowed:
            raise UserError(f"--set {key}: this command takes only {', '.join(allowed)}.")
    return read_values(settings=settings).get("data", {})


def reading_config(schema: Schema, *forms: Mapping[str, Any]) -> DataConfig:
    """The ``[data]`` that reads files for a model. A later form overrides an earlier one.

    Their ``optional_columns`` add up.
    """
    values = schema.data_settings()
    if schema.with_clock(None).with_extras(()) == CRITEO:  # Those are what no names stand for.
        values = {key: value for key, value in values.items() if key not in FEATURE_KEYS}
    if clock := schema.clock:
        values |= {"time": clock.column, "time_format": clock.format, "timezone": clock.timezone}
    for form in forms:
        optional = values.get("optional_columns", [])
        values |= form
        if isinstance(own := form.get("optional_columns"), list):
            values["optional_columns"] = [*optional, *own]
    if not clock:
        values.pop("time_format", None)
    return parse_recipe({"data": values}, "the settings").data


def _read(source: str) -> dict[str, Any]:
    built_in = {path.stem: path for path in BUILT_IN.glob("*.toml")}
    path = Path(source)
    if not path.is_file():
        if source in built_in:
            return tomllib.loads(built_in[source].read_text(encoding="utf-8"))
        raise UserError(
            f"There is no recipe file {source}. Give a TOML file or a built-in recipe "
            f"({', '.join(sorted(built_in))}); click logs go after --data."
        )
    try:
        if path.stat().st_size > 2**20:
            raise ValueError("it is larger than 1 MB")
        raw = path.read_bytes()
        values = tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {source} as a TOML recipe: {error}. Each file of click logs takes its "
            "own --data, and a glob needs quotes."
        ) from None
    _anchor_paths(values, path.absolute().parent)
    return values


def apply_setting(values: dict[str, Any], setting: str) -> None:
    """Put ``KEY=VALUE`` into a recipe's values. The value is TOML, or else plain text."""
    key, equals, text = setting.partition("=")
    if not equals or not key.strip().rpartition(".")[2]:
        raise UserError(f"--set {setting}: write KEY=VALUE, such as --set train.epochs=2.")
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except ValueError:
        value = text
    put_setting(values, key.strip(), value, f"--set {setting}")


def put_setting(values: dict[str, Any], key: str, value: Any, origin: str = "") -> None:
    """Put a value under a dotted key. A number in it chooses one of ``data.joins``, from 0."""
    *sections, last = key.split(".")
    table: Any = values
    for place, section in enumerate(sections):
        table = table.setdefault(section, [] if sections[: place + 1] == ["data", "joins"] else {})
        if isinstance(table, list) and section == "joins":
            if sections[place + 1 : place + 2] == [str(len(table))]:
                table.append({})
            table = {str(number): join for number, join in enumerate(table)}
            if not table.keys() & sections[place + 1 : place + 2]:
                raise UserError(
                    f"{origin or key}: the recipe has {len(table)} join(s). Name one by its number "
                    "from 0, and then its setting, as in data.joins.0.paths."
                )
        if not isinstance(table, dict):
            raise UserError(f"{origin or key}: {section} is a value, not a section.")
    table[last] = value


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Make paths absolute. Values of the wrong type are left for validation to report."""
    anchor_import_path(values.get("model"), folder)
    data, train = values.get("data"), values.get("train")
    for key in PATH_KEYS:
        _anchor_patterns(data, key, folder)
    joins = data.get("joins") if isinstance(data, dict) else None
    for join in joins if isinstance(joins, list) else ():
        _anchor_patterns(join, "paths", folder)
    for key in ("resume_from", "warm_start"):
        if isinstance(train, dict) and isinstance(train.get(key), str) and not is_uri(train[key]):
            train[key] = os.path.abspath(folder / os.path.expanduser(train[key]))


def _anchor_patterns(section: Any, key: str, folder: Path) -> None:
    if isinstance(section, dict) and isinstance(section.get(key), str | list):
        paths = [section[key]] if isinstance(section[key], str) else section[key]
        section[key] = [_anchor_pattern(path, folder) for path in paths]


def _anchor_pattern(path: Any, folder: Path) -> Any:
    if not isinstance(path, str) or not path or is_uri(path):
        return path
    path = os.path.expanduser(path)
    # The folder's own name is never a pattern, whatever characters it holds.
    base = str(folder) if (folder / path).exists() else glob.escape(str(folder))
    return os.path.normpath(os.path.join(base, path))
