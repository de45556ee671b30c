import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from clickmill.core.errors import UserError
from clickmill.data.sources.synthetic import write_criteo
from clickmill.schema.columns import CRITEO
from tests.data.logs import line, preprocess, read, simple_parser

pytestmark = pytest.mark.usefixtures("small_pieces")
HEADER = "\t".join(CRITEO.names) + "\n"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("forms") / "log"
    write_criteo(path, 24)
    return path.read_text()


def each_row(text, change, separator="\t"):
    rows = (change(n, row.split("\t")) for n, row in enumerate(text.splitlines()))
    return "".join(separator.join(row) + "\n" for row in rows)


def zipped(**members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.txt", content)
    return out.getvalue()


def tarred(mode="w:gz", **members):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(f"./{name}.txt")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def as_published(text):
    """The names and types of the Terabyte data's Parquet files."""
    fields = [[field or None for field in column] for column in zip(*table(text), strict=True)]
    names = [f"integer_feature_{i}" for i in range(1, 14)]
    names += [f"categorical_feature_{i}" for i in range(1, 27)]
    numbers = [pa.array(column, pa.string()).cast(pa.int32()) for column in fields[:14]]
    return pa.table([*numbers, *fields[14:]], ["label", *names])


def table(text):
    return [row.split("\t") for row in text.splitlines()]


def parquet(content):
    pq.write_table(content, out := io.BytesIO(), row_group_size=10)
    return out.getvalue()


def orc(content):
    pyarrow.orc.write_table(content, out := io.BytesIO(), compression="zstd")
    return out.getvalue()


def arrow(content, new=pa.ipc.new_file):
    with new(out := io.BytesIO(), content.schema) as writer:
        writer.write_table(content, max_chunksize=5)
    return out.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


TEXTS = {
    "header": lambda t: HEADER + t,
    "crlf": lambda t: (HEADER + t).replace("\n", "\r\n"),
    "cr": lambda t: t.replace("\n", "\r"),
    "semicolons": lambda t: (HEADER + t).replace("\t", ";"),
    "hive": lambda t: each_row(t, lambda n, row: [f or "\\N" for f in row], "\x01"),
    "quoted": lambda t: each_row(HEADER + t, lambda n, row: [f'"{f}"' for f in row], ","),
    "spaced": lambda t: each_row(HEADER + t, lambda n, row: [f'"{f}"' for f in row], ", "),
    "blank lines": lambda t: "\n" + t.replace("\n", "\n \n") + "\t" * 39 + "\n",
    "title": lambda t: "Clicks, week 3\n\n" + HEADER + t,
    "upper case": lambda t: (HEADER + t).upper(),
    "other order": lambda t: each_row(HEADER + t, lambda n, row: row[::-1]),
    "missing words": lambda t: each_row(
        t, lambda n, row: [f or ("NaN", "NULL", "\\N")[n % 3] for f in row]
    ),
    "row ids": lambda t: each_row(t, lambda n, row: [str(n), *row], ","),
    "pandas index": lambda t: each_row(HEADER + t, lambda n, row: [str(n or ""), *row], ","),
    "spark header": lambda t: "\t".join(f"_c{i}" for i in range(40)) + "\n" + t,
    "trailing separator": lambda t: t.replace("\n", "\t\n"),
    "tabs stripped": lambda t: "\n".join(row.rstrip("\t") for row in t.splitlines()),
}
PACKED = {
    "gzip": lambda t: gzip.compress(t.encode()),
    "zstd": lambda t: zstd(t[:999].encode()) + zstd(t[999:].encode()),
    "bzip2": lambda t: bz2.compress(t.encode()),
    "xz": lambda t: lzma.compress(t.encode()),
    "zip": lambda t: zipped(README="About", day=gzip.compress(t.encode())),
    "tar": lambda t: tarred("w", day=t.encode())[: 1024 + len(t)],
    "kaggle": lambda t: tarred(readme=b"About", test=line()[2:].encode(), train=t.encode()),
    "parquet": lambda t: parquet(as_published(t)),
    "parquet in gzip": lambda t: gzip.compress(parquet(as_published(t))),
    "spark parquet": lambda t: parquet(
        pa.table([*zip(*table(t), strict=True)], [f"_{i}" for i in range(1, 41)])
    ),
    "orc": lambda t: orc(as_published(t)),
    "orc in gzip": lambda t: gzip.compress(orc(as_published(t))),
    "arrow": lambda t: arrow(as_published(t)),
    "arrow stream": lambda t: arrow(as_published(t), pa.ipc.new_stream),
}


@pytest.mark.parametrize("form", [*TEXTS, *PACKED, "utf-8-sig", "utf-16", "utf-16-be"])
def test_every_form_gives_the_same_rows(tmp_path, log, form):
    path = tmp_path / "misnamed.csv.gz"
    if form in PACKED:
        path.write_bytes(PACKED[form](log))
    else:
        path.write_bytes(TEXTS[form](log).encode() if form in TEXTS else log.encode(form))
    assert read(path) == simple_parser(log)


@pytest.mark.parametrize("form", PACKED)
def test_a_cut_off_file_is_an_error_wherever_it_is_cut(tmp_path, log, form):
    whole, path = PACKED[form](log), tmp_path / "day"
    for size in (len(whole) // 2, len(whole) - (600 if form == "tar" else 3)):
        path.write_bytes(whole[:size])
        with pytest.raises(UserError, match="day is a cut-off or damaged"):
            read(path)


def test_what_is_unclear_names_the_setting_that_settles_it(tmp_path, log):
    path, names = tmp_path / "day", ["when", *CRITEO.names]
    decimals = each_row(log, lambda n, row: [row[0], row[1] and f"{row[1]},0", *row[2:]], ";")
    for content, key, value in [
        (zipped(monday=log, tuesday=line()), "member", "monday.txt"),
        (decimals.encode(), "decimal", ","),
        (log.replace("\t", "^").encode(), "separator", "^"),
        (("Clicks\n" + log).encode(), "skip_lines", 1),
        ((line() + HEADER + log).encode(), "skip_lines", 1),
        (each_row(log, lambda n, row: ["0", *row]).encode(), "column_names", names),
    ]:
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"day.*data.{key}"):
            preprocess(tmp_path / "store", path)
        assert read(path, **{key: value}) == simple_parser(log)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER.replace("C3\t", "") + line(), "has no column 'C3'"),
        (HEADER.replace("\n", "\tc1\tC1\n") + line(), "columns 15 and 42 are both 'C1'"),
        ("a," * 20_000, "20,001 columns, and the limit is 10,000"),
        (line() * 9000 + "x" * 2**21 + "\n" + line(), "has a line of over"),
        ("\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is not text, Parquet, ORC or Arrow"),
        (line() * 3 + "1\t2\t3", "ends in the middle of a row"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_is_refused(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr("clickmill.data.readers.text.PIECE_BYTES", 2**23)
    (tmp_path / "day").write_text(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "day")


@pytest.mark.parametrize(
    ("name", "rows", "clicks", "notice"),
    [
        ("trailing_tabs_stripped.txt", 1000, 205, "short rows were padded"),
        ("id_label_crlf.csv", 500, 112, ""),
        ("id_label_no_header.csv", 500, 112, "taken as a row id"),
        ("dummy_labels.csv", 300, 0, ""),
        ("pandas_commas.txt", 200, 49, ""),
        ("pandas_index.csv", 200, 49, ""),
        ("spark_parquet.txt", 3367, 886, ""),
        ("imputed_part-00000", 300, 73, ""),
    ],
)
def test_real_forms(tmp_path, real_data, monkeypatch, name, rows, clicks, notice):
    monkeypatch.setattr("clickmill.data.readers.text.PIECE_BYTES", 2**16)
    monkeypatch.setattr("clickmill.data.readers.columnar.PIECE_ROWS", 1000)
    events = []
    manifest = preprocess(tmp_path, real_data / "forms" / name, listener=events.append).manifest
    assert (manifest["rows"], manifest["clicks"]) == (rows, clicks)
    said = "".join(event.get("message", "") for event in events)
    assert notice in said if notice else not said


def test_real_forms_agree_and_can_be_scored_without_labels(real_data, monkeypatch):
    monkeypatch.setattr("clickmill.data.readers.text.PIECE_BYTES", 2**16)
    forms = real_data / "forms"
    assert read(forms / "id_label_no_header.csv") == read(forms / "id_label_crlf.csv")
    assert read(forms / "pandas_index.csv") == read(forms / "pandas_commas.txt")
    for name in ("id_no_label.csv", "spark_header_unlabelled.csv"):
        assert [row[0] for row in read(forms / name, training=False)] == [-1] * 300
        with pytest.raises(UserError, match="has no label"):
            read(forms / name)
