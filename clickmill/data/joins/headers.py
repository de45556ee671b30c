"""Which of a recipe's columns some files have, found as the readers find them."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.core.hashing import fingerprint
from clickmill.core.resources import cores
from clickmill.data.readers.layout import UNLABELLED
from clickmill.data.readers.reader import open_log
from clickmill.data.sources.digests import is_on_disk, local_source
from clickmill.formats.manifests import Source, Sources
from clickmill.schema.columns import Column, Role, Schema

_FORMAT_VERSION = 1
#: By path, the wanted columns that a file has.
Headers = dict[str, set[str]]


def headers_of(sources: Sources, names: Collection[str], config: DataConfig, store: str) -> Headers:
    """Look for these columns in the files that are not empty. The store keeps each answer.

    Of files that take a download, only the first and the last of each role are looked at.
    """
    schema = Schema.of(UNLABELLED, extras=(Column(name, Role.KEY) for name in sorted(names)))
    config = config.model_copy(update={"label": UNLABELLED, "optional_columns": []})
    settings = config.parse_key(schema)

    def header(source: Source) -> list[str] | None:
        key = fingerprint(["header", source.path, source.digest, settings])
        location = storage.join(store, "digests", f"{key}.json")
        if not (record := storage.read_optional(location, _FORMAT_VERSION)):
            found = _read(source, config, schema)
            record = {"format_version": _FORMAT_VERSION, "digest": source.digest, "columns": found}
            storage.write_json(location, record)
        return record["columns"]

    chosen = _chosen([source for source in sources if source.size or not is_on_disk(source)])
    with ThreadPoolExecutor(cores() + 2) as pool:
        found = zip(chosen, pool.map(header, chosen), strict=True)
        return {source.path: {*columns} for source, columns in found if columns is not None}


def _chosen(sources: Sequence[Source]) -> list[Source]:
    chosen = [source for source in sources if is_on_disk(source)]
    for _, own in groupby((s for s in sources if not is_on_disk(s)), key=lambda each: each.role):
        first, *others = own
        chosen += [first, *others[-1:]]
    return chosen


def _read(source: Source, config: DataConfig, schema: Schema) -> list[str] | None:
    with (
        local_source(source, config) as path,
        open_log(path, source.path, config, schema, training=True) as log,
    ):
        layout = log.parser.layout
    return [name for name in schema.names if layout.has(name)] if layout.width else None
