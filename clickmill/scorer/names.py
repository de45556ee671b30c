"""Matching a model's column names with those of a file, a frame or a request."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

#: Criteo's columns, each with the names that its Parquet files and TorchRec give it.
CRITEO_ALIASES = {
    **{f"I{i}": (f"integer_feature_{i}", f"int_{i - 1}") for i in range(1, 14)},
    **{f"C{i}": (f"categorical_feature_{i}", f"cat_{i - 1}") for i in range(1, 27)},
}


class Names:
    """Finds wanted columns by their names, in any case and with spaces, dashes or underscores."""

    def __init__(self, wanted: Mapping[str, Sequence[str]]) -> None:
        """``wanted`` has each column's own name first, and then any aliases."""
        self.wanted = wanted
        self._order = {column: number for number, column in enumerate(wanted)}
        self._meanings: dict[str, list[str]] = {}
        for column, names in wanted.items():
            for name in names:
                self._meanings.setdefault(fold_name(name), []).append(column)

    @classmethod
    def of(cls, columns: Iterable[str]) -> "Names":
        """The names of a model's inputs, with Criteo's aliases if it has all of its columns."""
        columns = [*columns]
        aliases = CRITEO_ALIASES if CRITEO_ALIASES.keys() <= {*columns} else {}
        return cls({name: (name, *aliases.get(name, ())) for name in columns})

    def meanings(self, name: object) -> Sequence[str]:
        """The columns that a name may stand for. A name may be a number."""
        return self._meanings.get(fold_name(str(name)), ())

    def find(self, names: Sequence[object]) -> dict[str, list[int]]:
        """Where each wanted column could be, in their order. An exact name beats any other."""
        matches: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            for column in self.meanings(name):
                matches.setdefault(column, []).append(place)
        found = {}
        for column in sorted(matches, key=self._order.__getitem__):
            exact = [place for place in matches[column] if names[place] == self.wanted[column][0]]
            if places := exact or [p for p in matches[column] if names[p] not in self.wanted]:
                found[column] = places
        return found


def fold_name(name: str) -> str:
    """A name without its case, and with one mark for spaces, dashes and underscores."""
    if not name or (name.isascii() and name.isalnum()):
        return name.lower()
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
