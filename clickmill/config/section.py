"""The base of every recipe section, and the rule by which its settings enter keys.

Stage keys, resuming and warm starts all compare ``Section.keyed()``. A setting enters that only
where it differs from the value that gives the behaviour from before it existed, so adding a
setting invalidates nothing for those who do not use it. That value is the setting's default,
unless its annotation has an ``Earlier``.
"""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, model_validator

#: Release 0.1.0 put these in its keys whatever their values, and stored keys must stay valid.
#: Never add to this.
_ALWAYS_KEYED = {
    "data": (
        "exclude last_days format label numbers categories lists id_column split val_fraction "
        "test_fraction val_days test_days max_val_rows max_test_rows logged_negatives "
        "max_bad_rows separator list_separator quoted decimal encoding skip_lines column_names "
        "member"
    ),
    "features": (
        "ids min_count max_ids max_ids_by_column drop_stale_ids hash_rows hash_rows_by_column "
        "number_buckets bucket_edges multi_hot_sizes multi_hot_distribution"
    ),
    "model": (
        "kind embedding_dim bottom_layers top_layers cross_layers cross_rank projection_layers_1 "
        "projection_layers_2 transformer_layers transformer_width dropout import_path source_code"
    ),
    "train": (
        "epochs rehearsals batch_size max_steps_per_epoch drop_last shuffle micro_batches "
        "precision tf32 table_optimizer table_lr table_damping dense_optimizer dense_lr epsilon "
        "embedding_l2 warmup_fraction decay_fraction warmup_steps decay_start decay_steps "
        "keep_negatives validate_every patience target_auc keep_best compact_checkpoint "
        "only_new_rows sharding collectives"
    ),
    "quantize": ("precision dense_precision max_auc_loss max_calibration_shift"),
    "export": ("formats"),
    "promotion": ("max_auc_loss max_calibration_loss min_rows"),
}


@dataclass(frozen=True)
class Earlier:
    """``Annotated[int, Earlier(0)]``: the value of a new setting that changes nothing."""

    value: Any


def changed_settings(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """The settings in which two results of ``keyed()`` differ. Either may be an older release's."""
    return [key for key in {**wanted, **stored} if stored.get(key, ...) != wanted.get(key, ...)]


def _order_form(schema: dict[str, Any], section: Any) -> None:
    """Prefect's form shows fields by their ``position``."""
    order = [*dict.fromkeys([*section.most_changed, *schema["properties"]])]
    fields = schema["properties"]
    schema["properties"] = {name: fields[name] | {"position": n} for n, name in enumerate(order)}


class Section(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, json_schema_extra=_order_form
    )

    #: The section's name in a recipe, if any of its settings enter keys.
    section: ClassVar[str] = ""
    #: Fields that come first in a form.
    most_changed: ClassVar[tuple[str, ...]] = ()
    #: Fields that cannot change a stage's result, and so are in no stage key.
    unkeyed: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _suggest_nearest_key(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}; {cls._advice(str(key))}")
        return values

    @classmethod
    def _advice(cls, key: str) -> str:
        known = {name: name for name in cls.model_fields}
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                for inner in field.annotation.model_fields:
                    known.setdefault(inner, f"{name}.{inner}")
        nearest = difflib.get_close_matches(key.lower(), known, n=1)
        if nearest:
            return f"did you mean {known[nearest[0]]!r}?"
        return f"the keys here are {', '.join(cls.model_fields)}"

    def keyed(self) -> dict[str, Any]:
        """The settings that enter a stage key."""
        always = self.model_dump(mode="json", include=self._always_keyed())
        return always | self.keyed_later()

    def keyed_later(self) -> dict[str, Any]:
        """Of those, the ones that came after release 0.1.0 and are in use."""
        earlier = self._earlier_values()
        used = {name for name, value in earlier.items() if getattr(self, name) != value}
        return self.model_dump(mode="json", include=used)

    @classmethod
    def from_keyed(cls, values: Mapping[str, Any]) -> Self:
        """The section whose ``keyed()`` gave these values, in this release or an earlier one."""
        return cls.model_validate({**cls._earlier_values(), **values})

    @classmethod
    def _always_keyed(cls) -> set[str]:
        return {*_ALWAYS_KEYED.get(cls.section, "").split()}

    @classmethod
    def _earlier_values(cls) -> dict[str, Any]:
        others = cls._always_keyed() | cls.unkeyed
        return {
            name: next((m.value for m in field.metadata if isinstance(m, Earlier)), field.default)
            for name, field in cls.model_fields.items()
            if name not in others
        }
