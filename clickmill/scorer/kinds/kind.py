"""What a kind of feature defines, and what its functions are given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ..id_rules import IdRule


@dataclass(frozen=True)
class ValueForm:
    """How a log writes its values: the settings that converting a column depends on."""

    id_rule: IdRule
    decimal: str = "."
    #: ``data.list_separator``, if it is set.
    list_separator: str | None = None
    #: Whether memory counts for more than speed, as in the server.
    saves_memory: bool = False

    @property
    def separator(self) -> str:
        return self.list_separator or "|"


@dataclass(frozen=True)
class Feature:
    """A model's input column, and the slots that it fills in its kind's tensor."""

    name: str
    kind: "FeatureKind"
    first_slot: int = 0
    slots: int = 1
    #: Whether a list that is too long keeps its last items, and not its first.
    keep_last: bool = False

    @property
    def place(self) -> slice:
        return slice(self.first_slot, self.first_slot + self.slots)


@dataclass(frozen=True)
class FeatureKind:
    """All that is particular to one kind of feature, from the recipe to the network.

    A model takes two tensors of raw values: ``dense``, float32 with NaN where a value is missing,
    and ``ids``, int64 with -1. Ids are looked up in embedding tables, and single floats are
    standardised and bucketed. Lists of floats are encoded by their kind's ``layer``.
    """

    #: Its columns' role in a schema, and its name among a network's inputs.
    name: str
    #: The key of ``[data]`` that lists its columns, and that key's description.
    setting: str
    description: str
    tensor: Literal["dense", "ids"]
    #: The key that lists its features in ``inputs.json``, within the tensor's object.
    entry: str
    #: Converts a column of any type: to a NumPy vector, or for lists to an Arrow array. Raises
    #: ``BadValues`` for wrong rows, and ``ValueError`` if the whole column is wrong. Text files
    #: give text, and a column that is absent or all null arrives as null text.
    convert: Callable[[pa.Array, Feature, ValueForm], Any]
    #: Turns a converted column into the one that shards hold.
    store: Callable[[Any, ValueForm], pa.Array]
    #: Three raw values for ``examples.json``, given those of a made-up row in the feature's slots.
    examples: Callable[[Feature, np.ndarray, ValueForm], list[Any]]
    #: A quicker way from a few of Python's values to their slots. None leaves them to ``convert``.
    convert_plain: Callable[[Sequence[Any], Feature, ValueForm], np.ndarray | None] | None = None
    #: Makes a column for ``convert`` of Python's values, if Arrow's own way would not do.
    to_arrow: Callable[[Any], pa.Array] | None = None
    #: Raises ``ValueError`` if a file's first rows, or a caller's rows, do not fit the form.
    check: Callable[[pa.Array, ValueForm], None] | None = None

    #: Only for lists: lays a converted or stored column out as ``[rows, slots]``. The recipe gives
    #: each such feature its number of slots, up to ``most_slots``.
    to_slots: Callable[[pa.Array, Feature], np.ndarray] | None = None
    most_slots: int = 1
    #: Whether shards hold whole lists, of which ``to_slots`` takes one end.
    truncates: bool = False
    #: Given the features and the embedding width, builds the torch module that maps a network's
    #: named inputs to an embedding for each feature, ``[batch, features, width]``.
    layer: Callable[[Sequence[Feature], int], Any] | None = None

    @property
    def is_list(self) -> bool:
        return self.to_slots is not None
