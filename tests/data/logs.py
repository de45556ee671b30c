"""Small logs to read, and independent answers to hold the readers to."""

import os
import re
import unicodedata
import zlib

import numpy as np
import pyarrow as pa

from clickmill.config.recipe import parse_recipe
from clickmill.data.readers.reader import open_log
from tests.pipeline import run_stages

ROW = ["1", *map(str, range(13)), *(f"{0xFFFFFF00 + i:08x}" for i in range(26))]


def line(**changes):
    fields = [*ROW]
    for place, value in changes.items():
        fields[int(place[1:])] = value
    return "\t".join(fields) + "\n"


def preprocess(store, data, *settings, **options):
    return run_stages(store, data, *settings, until="preprocess", **options)["preprocess"]


def table_of(output):
    paths = [os.path.join(output.path, shard["path"]) for shard in output.manifest["shards"]]
    return pa.concat_tables(pa.ipc.open_file(path).read_all() for path in paths)


def rows_of(table):
    return [list(row.values()) for row in table.to_pylist()]


def read(path, training=True, **settings):
    """A file's rows, without a store. There must be no bad one."""
    rows = []
    config = parse_recipe({"data": settings}).data
    with open_log(str(path), path.name, config, config.columns, training) as log:
        for piece, _ in log.pieces:
            parsed = log.parser.parse(piece)
            assert not parsed.rejects
            rows += rows_of(parsed.batch)
    return rows


def simple_number(field):
    return float(np.float32(float(field))) if field else None


def simple_parser(text):
    def category(field):
        if len(field) == 8 and set(field) <= set("0123456789abcdefABCDEF"):
            return int(field, 16)
        return zlib.crc32(field.encode())

    rows = [row.split("\t") for row in text.splitlines() if row]
    return [
        [int(row[0]), *map(simple_number, row[1:14])]
        + [category(field) if field else None for field in row[14:]]
        for row in rows
    ]


def simple_hash(text):
    """An own id, as the manual defines it."""
    text = unicodedata.normalize("NFKC", text).strip(" \t\r\n\v\f")
    if text.lower() in ("", "nan", "null", "\\n"):
        return None
    if re.fullmatch(r"-?[0-9]+\.0+", text):
        text = text.partition(".")[0]
    value = 0xCBF29CE484222325
    for byte in (text.lower() if text.lower() in ("true", "false") else text).encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value % 2**63
