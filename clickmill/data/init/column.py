"""One column of a log's sample, read as text, as numbers, as ids or as lists."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.data.init import names
from clickmill.scorer.id_rules import to_hashed_ids
from clickmill.scorer.kinds.multi_hot import holds_floats, to_id_lists, to_slots
from clickmill.scorer.values import NO_ID, BadValues, to_numbers, to_text


@dataclass
class SampledColumn:
    """One column of the sample, with the list separator and decimal mark to read it by."""

    name: str
    values: pa.Array
    list_separator: str = "|"
    decimal: str = "."
    is_separator_given: bool = False

    @cached_property
    def text(self) -> pa.Array:
        """The non-missing values as text. Empty for lists, and for types without a text form."""
        values = self.values
        if pa.types.is_floating(values.type) and not names.is_id(self.name):
            values = values.cast(pa.string())  # As a quantity, a float may be of any size.
        try:
            text = to_text(values)
        except (ValueError, pa.ArrowException):
            return pa.array([], pa.large_string())
        words = pc.ascii_lower(pc.ascii_trim_whitespace(text))
        return text.filter(pc.invert(pc.is_in(words, pa.array(NO_ID))))

    @cached_property
    def distinct(self) -> int:
        return len(pc.unique(self.text))

    @property
    def repeats(self) -> bool:
        """Whether it has several values, and each in over two rows on average."""
        return 1 < self.distinct < len(self.values) / 2

    @cached_property
    def examples(self) -> pa.Array:
        """Up to 2,000 non-missing values, evenly spaced over the sample."""
        count = len(self.text)
        return self.text.take(np.linspace(0, count - 1, min(count, 2000)).astype(int))

    @cached_property
    def numbers(self) -> np.ndarray:
        """The values as floats, with NaN for those that are missing or not numbers."""
        try:
            return to_numbers(self.values, self.decimal)
        except BadValues as bad:
            wrong = np.isin(np.arange(len(self.values)), [*bad.reasons])
            return to_numbers(pc.if_else(wrong, None, self.values), self.decimal)

    @cached_property
    def ids(self) -> np.ndarray:
        """The ids that a run would make of the values, with -1 where missing."""
        return to_hashed_ids(self.values)

    @cached_property
    def distinct_ids(self) -> pa.Array:
        return pc.unique(pa.array(self.ids[self.ids >= 0]))

    @cached_property
    def may_be_key(self) -> bool:
        """Whether it holds ids that another table could share, and not fractions or lists."""
        if not len(self.text) or self.share(r"^-?\d*[.,]\d*[1-9]") > 0.1 or self.is_vector:
            return False
        try:
            return len(self.distinct_ids) > 0
        except (ValueError, pa.ArrowException):
            return False

    @cached_property
    def lists(self) -> pa.Array:
        return to_id_lists(self.values, self.list_separator)

    @cached_property
    def is_vector(self) -> bool:
        """Whether it holds lists of floats, by its type, its values or its header."""
        declared = names.declared_type(self.name)
        if declared in ("token", "float_seq"):
            return declared == "float_seq"
        if pa.types.is_nested(self.values.type):
            return holds_floats(self.values)
        if not holds_floats(self.examples):
            return False
        # Free text, such as a query, may look like a vector in a few rows.
        rows = range(0, len(self.examples), len(self.examples) // 100 + 1)
        return sum(holds_floats(self.examples[row : row + 1]) for row in rows) > 0.05 * len(rows)

    def share(self, pattern: str) -> float:
        """The share of the non-missing values that match a regular expression."""
        return pc.mean(pc.match_substring_regex(self.examples, pattern)).as_py() or 0.0

    def share_of_numbers(self, decimal: str) -> float:
        try:
            to_numbers(self.examples, decimal)
        except BadValues as bad:
            return 1 - len(bad.reasons) / len(self.examples)
        return 1.0

    def determines(self, values: np.ndarray) -> bool:
        """Whether these ids repeat, and each has the same one of ``values`` in all its rows."""
        if not self.repeats:
            return False
        ids = to_text(self.values).dictionary_encode().indices.to_numpy()
        ranks, first = np.unique(values, return_inverse=True)[1], np.unique(ids, True)[1]
        return np.array_equal(ranks, ranks[first][ids])

    def as_feature(self, role: str) -> np.ndarray:
        """The values that a model would get in this role. For a list, only its first id."""
        if role == "dense":
            return self.numbers
        if role == "multi-hot":
            return to_slots(self.lists, 1)[:, 0]
        return self.ids
