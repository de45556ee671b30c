"""A Delta table's current files, as the ``deltalake`` library reads them from its log."""

import functools
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.data.files.partitions import natural, partition_values
from clickmill.data.files.remote import RemoteStatus

#: Table features that leave the Parquet files readable as they are. The last two are harmless
#: until they are used, which ``_refusal`` checks.
_READABLE_FEATURES = {
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening"),
    *("typeWidening-preview", "variantType", "variantType-preview"),
    *("deletionVectors", "columnMapping"),
}
_EXPORT = "Export its rows to a new folder as Parquet, and give that folder."
#: The operations, besides appends, that leave every file in the table.
_KEEP_FILES = {
    *("CREATE TABLE", "CREATE TABLE AS SELECT", "SET TBLPROPERTIES", "UPGRADE PROTOCOL"),
    *("ADD COLUMN", "ADD COLUMNS", "CHANGE COLUMN", "VACUUM START", "VACUUM END"),
}


@dataclass(frozen=True, eq=False)
class Table:
    """One version of a table."""

    root: str
    #: The current files by path, with the size and the time that the log gives.
    files: dict[str, RemoteStatus]
    partition_columns: list[str]


def open_table(root: str) -> Table:
    """Open a table's newest version. Refuses a table whose files differ from its rows."""
    column_names.cache_clear()
    with _opened(root) as log:
        added = pa.table(log.get_add_actions())
    rows = added.select(["path", "size_bytes", "modification_time"]).to_pylist()
    named = {unquote(row["path"]): row for row in rows}
    if refusal := _refusal(log, added, named):
        raise UserError(f"The Delta table {root} {refusal}")
    files = {}
    for name in sorted(named, key=natural):
        size, milliseconds = named[name]["size_bytes"], named[name]["modification_time"]
        # A table never writes to a file again, so the name stands for the content.
        files[f"{root}/{name}"] = RemoteStatus(size, milliseconds * 10**6, name)
    return Table(root, files, log.metadata().partition_columns)


@functools.cache
def column_names(root: str) -> list[str]:
    """The columns of a table's schema. They are cached until a table is listed again."""
    with _opened(root) as log:
        return [field.name for field in log.schema().fields]


def is_row_tracking(column: str) -> bool:
    """Whether this is a hidden column, which row tracking adds to the files that it rewrites."""
    return column.startswith(("_row-id-col-", "_row-commit-version-col-"))


def was_rewritten(root: str) -> bool:
    """Whether a table has replaced or removed files, or its log is too short to tell."""
    with _opened(root) as log:
        version = log.version()
        commits = [*log.history(version)] if version else []

    def keeps_files(commit: dict[str, Any]) -> bool:
        details = commit.get("operationParameters") or {}
        mode = details.get("mode") or details.get("outputMode")
        return mode == "Append" or commit.get("operation") in _KEEP_FILES

    return len(commits) < version or not all(map(keeps_files, commits))


def _refusal(log: Any, added: pa.Table, names: Iterable[str]) -> str | None:
    """Why the table's Parquet files cannot be read as its rows, if they cannot."""
    if log.metadata().configuration.get("delta.columnMapping.mode", "none").lower() != "none":
        return f"uses column mapping, so its files have other column names than it. {_EXPORT}"
    if unknown := sorted({*(log.protocol().reader_features or ())} - _READABLE_FEATURES):
        return f"uses the feature {unknown[0]}, which clickmill does not read. {_EXPORT}"
    if "deletion_vector" in added.column_names and added["deletion_vector"].null_count < len(added):
        return (
            "has deletion vectors, so its files still hold rows that were deleted or updated. "
            "Run REORG TABLE … APPLY (PURGE), and set delta.enableDeletionVectors to false; or "
            "export its rows to a new folder as Parquet."
        )
    keys = log.metadata().partition_columns
    for name in names:
        if ":/" in name or name.startswith("/"):
            return f"has files outside its folder, as a shallow clone does. {_EXPORT}"
        if [*partition_values(name)] != keys or name.count("/") != len(keys):
            example = "as with delta.randomizeFilePrefixes"
            return f"keeps files outside its partitions' folders, {example}. {_EXPORT}"
    return None


def _s3_options(root: str) -> dict[str, str]:
    """boto3's server and credentials, and the bucket's region: delta-rs follows no redirect."""
    if unquote(root) != root:
        raise UserError(
            f"The Delta table {root} has a % escape in its address, and the deltalake library "
            "would read another folder's log. Copy the table to a name without a %."
        )
    import boto3

    from clickmill.storage.s3_requests import bucket_region, client

    # There are credentials, because the table was found with them.
    session, server = boto3.session.Session(), client().meta.endpoint_url
    now = session.get_credentials().get_frozen_credentials()
    options = {
        "aws_access_key_id": now.access_key,
        "aws_secret_access_key": now.secret_key,
        "aws_session_token": now.token,
        "aws_region": bucket_region(root),
        "aws_endpoint_url": None if server.endswith(".amazonaws.com") else server,
        "aws_allow_http": str(server.startswith("http://")).lower(),
    }
    return {key: value for key, value in options.items() if value}


@contextmanager
def _opened(root: str) -> Iterator[Any]:
    """The library's view of a table's log. Its errors become errors for the user."""
    try:
        from deltalake import DeltaTable
    except ModuleNotFoundError:
        raise UserError(
            f"{root} is a Delta table, which needs the package deltalake. Install clickmill with "
            "its delta extra: pip install 'clickmill[delta]'."
        ) from None
    options = None if storage.is_local(root) else _s3_options(root)
    address = quote(root, safe=":/")
    try:
        with ExitStack() as stack:
            if storage.is_local(root):
                # delta-rs decodes a %20 in a folder's name, however it is escaped.
                address = stack.enter_context(tempfile.TemporaryDirectory(prefix="clickmill-"))
                os.symlink(f"{root}/_delta_log", f"{address}/_delta_log")
            yield DeltaTable(address, storage_options=options)
    except Exception as error:  # The library's Rust core raises plain Exception and OSError too.
        problem = " ".join(str(error).replace(address, root).split())[:300].rstrip(".")
        raise UserError(
            f"Cannot read the log of the Delta table {root} ({problem}). Check that "
            f"{os.path.join(root, '_delta_log')} is whole, and may be read."
        ) from None
