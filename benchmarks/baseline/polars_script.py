"""Criteo TSV to Arrow, as one would write it in Polars."""

from pathlib import Path

import polars as pl

_NUMBERS = [f"I{number}" for number in range(1, 14)]
_IDS = [f"C{number}" for number in range(1, 27)]


def convert(log: Path, folder: Path) -> None:
    """The same columns and types as clickmill's shards, streamed and not compressed."""
    kinds = (
        {"label": pl.Int8} | dict.fromkeys(_NUMBERS, pl.Float32) | dict.fromkeys(_IDS, pl.String)
    )
    folder.mkdir()
    rows = pl.scan_csv(log, separator="\t", has_header=False, schema=kinds, quote_char=None)
    ids = pl.col(_IDS).str.to_integer(base=16, dtype=pl.UInt32)
    rows.with_columns(ids).sink_ipc(folder / "rows.arrow", compression="uncompressed")
