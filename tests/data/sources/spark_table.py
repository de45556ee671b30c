"""A Delta table as Spark writes it, imitated with pyarrow and a hand-written log."""

import json
import uuid
from itertools import count
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_TYPES = {"int8": "byte", "int32": "integer", "int64": "long", "float": "float", "double": "double"}
_WRITER_FEATURES = ["rowTracking", "domainMetadata", "typeWidening"]
_ROW_ID, _ROW_VERSION = (f"_row-{what}-col-{uuid.UUID(int=7)}" for what in ("id", "commit-version"))


def _spark_type(kind):
    if pa.types.is_list(kind):
        return {"type": "array", "elementType": _spark_type(kind.value_type), "containsNull": True}
    if pa.types.is_decimal(kind):
        return f"decimal({kind.precision},{kind.scale})"
    return "timestamp" if pa.types.is_timestamp(kind) else _TYPES.get(str(kind), str(kind))


class SparkTable:
    """Has row tracking and type widening. A file keeps the schema that it was written under."""

    def __init__(self, root, partition=None):
        self.root, self.partition = root, partition
        #: The current files' rows by name, oldest first.
        self.files = {}
        self.schema, self._versions, self._written = None, count(), count()
        (root / "_delta_log").mkdir(parents=True)

    def append(self, rows, int96=True):
        """With other columns or wider types, the table's schema becomes that of these rows."""
        actions = [] if rows.schema == self.schema else self._metadata(rows.schema)
        self._commit("WRITE", [*actions, *self._add(rows, int96)], mode="Append")

    def optimize(self, arrange=lambda rows: rows):
        self._rewrite("OPTIMIZE", [*self.files], arrange)

    def repartition(self, key):
        """Overwrite the table with its own rows, under another partition key or none."""
        self.partition = key
        self._commit("WRITE", self._metadata(self.schema), mode="Overwrite")
        self._rewrite("WRITE", [*self.files], lambda rows: rows)

    def delete(self, condition):
        hit = [name for name, rows in self.files.items() if len(rows.filter(condition))]
        self._rewrite("DELETE", hit, lambda rows: rows.filter(~condition))

    def restore(self, files):
        """Go back to an earlier copy of ``files``."""
        removed = self._remove([name for name in self.files if name not in files])
        self._commit("RESTORE", [*removed, *(self._entry(*each) for each in files.items())])

    def vacuum(self):
        for path in self.root.rglob("*.parquet"):
            if str(path.relative_to(self.root)) not in self.files:
                path.unlink()

    def _rewrite(self, operation, names, change):
        parts = [self.schema.empty_table(), *(self.files[name] for name in names)]
        rows = change(pa.concat_tables(parts, promote_options="permissive").cast(self.schema))
        self._commit(operation, [*self._remove(names), *self._add(rows, True, tracked=True)])

    def _add(self, rows, int96, tracked=False):
        key, actions = self.partition, []
        for value in rows[key].unique().to_pylist() if key else [None] * bool(len(rows)):
            own = rows.filter(pc.field(key) == value) if key else rows
            stored = own.drop_columns([key]) if key else own
            for hidden in (_ROW_ID, _ROW_VERSION) if tracked else ():
                first = 10**7 * next(self._written)
                stored = stored.append_column(hidden, pa.arange(first, first + len(own)))
            name = f"{key}={value}/" if key else ""
            name += f"part-00000-{uuid.uuid4()}.c000.snappy.parquet"
            (self.root / name).parent.mkdir(exist_ok=True)
            options = {"use_deprecated_int96_timestamps": int96, "store_schema": False}
            pq.write_table(stored, self.root / name, **options)
            actions.append(self._entry(name, own))
        return actions

    def _entry(self, name, rows):
        self.files[name], number = rows, next(self._written)
        key = self.partition
        add = {
            "path": quote(name, "/="),
            "partitionValues": {key: rows[key][0].as_py()} if key else {},
            "size": (self.root / name).stat().st_size,
            "modificationTime": 1_700_000_000_000 + number,
            "dataChange": True,
            "baseRowId": 10**7 * number,
            "defaultRowCommitVersion": 0,
        }
        return {"add": add}

    def _remove(self, names):
        self.files = {name: rows for name, rows in self.files.items() if name not in names}
        return [{"remove": {"path": quote(name, "/="), "dataChange": True}} for name in names]

    def _metadata(self, schema):
        self.schema = schema
        fields = [
            {"name": each.name, "type": _spark_type(each.type), "nullable": True, "metadata": {}}
            for each in schema
        ]
        features = {"readerFeatures": ["typeWidening"], "writerFeatures": _WRITER_FEATURES}
        metadata = {
            "id": str(uuid.UUID(int=1)),
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps({"type": "struct", "fields": fields}),
            "partitionColumns": [self.partition] if self.partition else [],
            "configuration": {
                "delta.enableRowTracking": "true",
                "delta.enableTypeWidening": "true",
                "delta.rowTracking.materializedRowIdColumnName": _ROW_ID,
                "delta.rowTracking.materializedRowCommitVersionColumnName": _ROW_VERSION,
            },
        }
        protocol = {"minReaderVersion": 3, "minWriterVersion": 7, **features}
        return [{"protocol": protocol}, {"metaData": metadata}]

    def _commit(self, operation, actions, **parameters):
        info = {"commitInfo": {"operation": operation, "operationParameters": parameters}}
        log = self.root / "_delta_log" / f"{next(self._versions):020d}.json"
        log.write_text("\n".join(map(json.dumps, [info, *actions])))
