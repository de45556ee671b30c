"""Vector features: a pretrained embedding to a row, which a learnt projection reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..values import FLOAT32_MAX, BadValues, LazyReasons, decoded, is_text
from .kind import Feature, FeatureKind, ValueForm
from .vector_text import MOST_SLOTS, from_sparse, parse_vectors, wrong_length

_SPARK_FIELDS = ["type", "size", "indices", "values"]


def vector_length(column: pa.Array, form: ValueForm) -> int | None:
    """The most common length of a column's vectors, or None if it cannot be read as vectors."""
    try:
        lengths = pc.list_value_length(_as_lists(column, None, form)).fill_null(0).to_numpy()
    except ValueError:
        return None
    lengths = lengths[(lengths > 0) & (lengths <= MOST_SLOTS)]
    return int(np.bincount(lengths).argmax()) if len(lengths) else None


def _as_lists(column: pa.Array, slots: int | None, form: ValueForm) -> pa.Array:
    """A column as lists of numbers, of any length."""
    column = decoded(column)
    if isinstance(column, pa.ExtensionArray):  # Such as Arrow's tensors.
        column = column.storage
    if is_text(column):
        return parse_vectors(column, slots, form)
    if pa.types.is_struct(column.type) and column.type.names == _SPARK_FIELDS:
        return _from_spark(column, slots)
    item_type = getattr(column.type, "value_type", None)
    if item_type is None or pa.types.is_nested(item_type) or pa.types.is_temporal(item_type):
        raise ValueError(f"it holds {column.type}, where lists of numbers are expected")
    if is_text(pa.nulls(0, item_type)):
        return _as_lists(_to_arrow(column.to_pylist()), slots, form)
    return column


def _convert(column: pa.Array, feature: Feature, form: ValueForm) -> pa.Array:
    """A column as lists of float32. One that is empty, or has only NaN, is missing and so null."""
    column = _as_lists(column, feature.slots, form)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    items = pc.list_flatten(column)
    if not pa.types.is_floating(items.type):
        items = items.cast(pa.float64(), safe=False)
    return _checked(items.to_numpy(zero_copy_only=False), lengths, feature.slots)


def _checked(items: np.ndarray, lengths: np.ndarray, slots: int) -> pa.Array:
    """The vectors with these items and lengths, if each is either whole or missing."""
    present, wrong = lengths == slots, (lengths != slots) & (lengths > 0)
    with np.errstate(over="ignore"):
        whole = items[np.repeat(present, lengths)] if wrong.any() else items
        matrix = whole.astype(np.float32, copy=False).reshape(-1, slots)
    if not (finite := np.isfinite(matrix).all(axis=1)).all():
        wrong[present] = ~finite & ~np.isnan(matrix).all(axis=1)
        present[present], matrix = finite, matrix[finite]
    if wrong.any():
        ends = np.cumsum(lengths)

        def reason(row: int) -> str:
            return _fault(items[ends[row] - lengths[row] : ends[row]], slots)

        raise BadValues(LazyReasons(np.flatnonzero(wrong), reason))
    offsets = np.append(0, np.cumsum(present)) * slots
    return pa.LargeListArray.from_arrays(offsets, matrix.ravel(), mask=pa.array(~present))


def _fault(vector: np.ndarray, slots: int) -> str:
    if len(vector) != slots:
        return wrong_length(len(vector), slots)
    place = int(np.argmin(np.abs(vector.astype(np.float64)) <= FLOAT32_MAX))
    if np.isnan(vector[place]):
        return f"value {place + 1} of the vector is NaN or null; give all its values, or none"
    return f"value {place + 1} of the vector is infinite, or too large for float32"


def _from_spark(column: pa.Array, slots: int | None) -> pa.Array:
    """Spark ML's vectors as lists. A sparse one has a size, and the indices of its values."""
    _, sizes, indices, values = column.flatten()
    if sizes.null_count == len(column):
        return values
    vectors = []
    for size, places, own in zip(*(c.to_pylist() for c in (sizes, indices, values)), strict=True):
        try:
            vectors.append(own if size is None else from_sparse(size, places, own, slots))
        except ValueError as error:
            raise BadValues({len(vectors): str(error)}) from None
    return pa.array(vectors, pa.large_list(pa.float64()))


def _numbers(value: Any) -> np.ndarray | None:
    """One of Python's values as an array, if it is a flat list of numbers."""
    if not isinstance(value, list | tuple) and not hasattr(value, "__array__"):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.ndim == 1 and array.dtype.kind in "fiu" else None


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _convert_plain(values: Sequence[Any], feature: Feature, form: ValueForm) -> np.ndarray | None:
    slots, missing = np.zeros((len(values), feature.slots), np.float32), []
    with np.errstate(over="ignore"):
        for row, value in enumerate(values):
            if _is_null(value):
                missing.append(row)
            elif (numbers := _numbers(value)) is not None and len(numbers) == feature.slots:
                slots[row] = numbers
            else:
                return None
    if not np.isfinite(slots).all():
        return None
    slots[missing] = np.nan
    return slots


def _to_arrow(values: Any) -> pa.Array:
    """Python's values as lists if all are lists of numbers, and otherwise as text."""
    if isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind in "fiu":
        offsets = np.arange(len(values) + 1) * values.shape[1]
        return pa.LargeListArray.from_arrays(offsets, values.ravel())
    arrays = [np.empty(0, np.float32) if _is_null(each) else _numbers(each) for each in values]
    if arrays and all(array is not None for array in arrays):
        offsets = np.cumsum([0, *map(len, arrays)])  # type: ignore[arg-type]
        return pa.LargeListArray.from_arrays(offsets, np.concatenate(arrays))  # type: ignore[arg-type]
    plain = (each.tolist() if hasattr(each, "tolist") else each for each in values)
    texts = [each.decode(errors="replace") if type(each) is bytes else str(each) for each in plain]
    return pa.array(texts, pa.large_string())


def _store(vectors: pa.Array, form: ValueForm) -> pa.Array:
    return vectors.cast(pa.list_(pa.float32()))


def _to_slots(vectors: pa.Array, feature: Feature) -> np.ndarray:
    given = vectors.flatten().to_numpy(zero_copy_only=False).reshape(-1, feature.slots)
    if len(given) == len(vectors):
        return given
    slots = np.full((len(vectors), feature.slots), np.nan, np.float32)
    slots[pc.list_value_length(vectors).fill_null(0).to_numpy() > 0] = given
    return slots


def _examples(feature: Feature, made_up: np.ndarray, form: ValueForm) -> list[Any]:
    rounded = [float(f"{value:.3g}") for value in np.nan_to_num(made_up)]
    return [rounded, [0.0] * feature.slots, None]


def _layer(features: Sequence[Feature], dim: int) -> Any:
    # Imported here, because scoring with ONNX needs no torch.
    from .projection import Projection

    return Projection([feature.slots for feature in features], dim)


KIND = FeatureKind(
    name="vector",
    setting="vectors",
    description="Pretrained embeddings: lists of floats, each with its length.",
    tensor="dense",
    entry="vectors",
    convert=_convert,
    convert_plain=_convert_plain,
    to_arrow=_to_arrow,
    store=_store,
    examples=_examples,
    to_slots=_to_slots,
    most_slots=MOST_SLOTS,
    layer=_layer,
)
