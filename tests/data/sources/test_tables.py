"""Delta tables, as the deltalake library writes and reads them, and the tables that are refused."""

import json
import random
import sys
from datetime import date

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.sources.discovery import expand, find_sources
from tests.data.logs import preprocess, simple_hash, table_of
from tests.pipeline import hearing


def rows(start, count=40, day=1):
    """Every tenth row is one and the same."""
    numbers = [n if n % 10 else 0 for n in range(start, start + count)]
    return pa.table(
        {
            "label": [n % 2 for n in numbers],
            "n": numbers,
            "z": [n * 7919 % 101 for n in numbers],
            "tags": [[f"t{n}"] * (n % 3) if n % 7 else None for n in numbers],
            "day": [date(2030, 2, day)] * count,
        }
    )


def append(table, new, **options):
    write_deltalake(table, new, mode="append", **options)


def sources_of(table, **settings):
    config = DataConfig(paths=[str(table)], **settings)
    return find_sources(config, str(table.with_name("store")))


def numbers_in(table, *settings):
    output = preprocess(table.with_name("store"), table, 'data.numbers=["n"]', *settings)
    return table_of(output)["n"].to_pylist()


def test_files_are_read_as_they_were_written_and_a_rewrite_gets_a_note(tmp_path):
    def notes(table, **settings):
        said, config = [], DataConfig(paths=[str(table)], **settings)
        find_sources(config, str(tmp_path / "store"), events=hearing(said))
        return said

    plain, by_day = tmp_path / "t", tmp_path / "by_day"
    for start in range(0, 160, 40):
        append(plain, rows(start))
        append(by_day, rows(start), partition_by=["day"])
    assert numbers_in(plain) == numbers_in(by_day) == rows(0, 160)["n"].to_pylist()
    assert not notes(plain)
    for table in (plain, by_day):
        DeltaTable(table).optimize.z_order(["z"])
    for (note,) in (notes(plain), notes(by_day, split="random")):
        assert "has rewritten its files" in note
    assert not notes(by_day)
    assert not notes(plain, time="day", numbers=["n"])


@pytest.mark.parametrize("seed", range(3))
def test_any_history_gives_the_rows_that_the_library_reads(tmp_path, seed):
    table, chance = tmp_path / "t", random.Random(seed)
    options = {"partition_by": ["day"]} if seed % 2 else {}
    append(table, rows(0), **options)
    for step in range(1, 7):
        append(table, rows(40 * step, day=chance.randint(1, 2)), **options)
        delta, n = DeltaTable(table), chance.randrange(40 * step)
        match chance.choice(["compact", "z_order", "delete", "update", "merge", "restore"]):
            case "compact":
                delta.optimize.compact()
            case "z_order":
                delta.optimize.z_order(["z"])
            case "delete":
                delta.delete(f"n = {n}")
            case "update":
                delta.update({"n": "n + 1000"}, predicate=f"n = {n}")
            case "merge":
                changes = pa.table({"n": [n if n % 10 else 1], "label": [1]})
                merge = delta.merge(changes, "s.n = t.n", source_alias="s", target_alias="t")
                merge.when_matched_update({"label": "s.label"}).execute()
            case "restore":
                delta.restore(chance.randrange(delta.version()))
        expected = pa.table(DeltaTable(table).scan(columns=["n"]).read_all())["n"].to_pylist()
        assert sorted(numbers_in(table)) == sorted(expected)


def test_partitions_are_days_and_columns(tmp_path):
    table, cities = tmp_path / "t", ["a b/c%20=é", None]
    for day in (3, 1, 2):
        new = rows(40 * day, day=day).append_column("city", pa.array(cities * 20))
        append(table, new, partition_by=["city", "day"])
    dates = [source.date for source in sources_of(table, last_days=2)]
    assert dates == ["2030-02-02"] * 2 + ["2030-02-03"] * 2
    columns = 'data.categories=["city"]', 'data.numbers=["n"]'
    read = table_of(preprocess(tmp_path / "store", table, *columns))
    pairs = set(zip(read["label"].to_pylist(), read["city"].to_pylist(), strict=True))
    assert pairs == {(0, simple_hash(cities[0])), (1, None)}


def test_a_pattern_within_a_table_gets_current_files_only(tmp_path):
    table = tmp_path / "t"
    for start in (0, 40):
        append(table, rows(start), partition_by=["day"])
    old = expand([str(table)])
    DeltaTable(table).optimize.compact()
    current = DeltaTable(table).file_uris()
    for pattern in (tmp_path, table / "day=2030-02-01", table / "*/*.parquet", *current):
        assert expand([str(pattern)]) == current
    with pytest.raises(UserError, match="not its current rows"):
        expand(old[:1])
    append(table, rows(80), partition_by=["day"])
    with pytest.raises(UserError, match="not its current rows"):
        expand([f"{table}/*/*.snappy.parquet"])


def commit(table, *actions):
    name = f"{DeltaTable(table).version() + 1:020d}.json"
    (table / "_delta_log" / name).write_text("\n".join(map(json.dumps, actions)))


def test_deletion_vectors_are_refused_once_there_is_one(tmp_path):
    append(table := tmp_path / "t", rows(0))
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    commit(table, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    assert len(expand([str(table)])) == 1
    log = (table / "_delta_log" / f"{0:020d}.json").read_text().splitlines()
    (add,) = (action["add"] for action in map(json.loads, log) if "add" in action)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "sizeInBytes": 36, "cardinality": 2}
    remove = {"path": add["path"], "dataChange": True}
    commit(table, {"remove": remove}, {"add": add | {"deletionVector": vector | {"offset": 1}}})
    for pattern in (table, table / "*.parquet"):
        with pytest.raises(UserError, match=r"has deletion vectors.*PURGE"):
            expand([str(pattern)])


def test_column_mapping_a_damaged_log_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    append(tmp_path / "t", rows(0), configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(UserError, match="uses column mapping"):
        expand([str(tmp_path / "t")])
    (tmp_path / "t/_delta_log" / f"{1:020d}.json").write_text('{"add": {"pa')
    with pytest.raises(UserError, match="Cannot read the log of the Delta table"):
        expand([str(tmp_path / "t")])
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UserError, match=r"clickmill\[delta\]"):
        expand([str(tmp_path / "t")])


@pytest.mark.parametrize(
    ("kind", "mark"), [("Iceberg", "metadata/v2.metadata.json"), ("Hudi", ".hoodie/1.commit")]
)
def test_other_tables_are_refused_from_above_and_within(tmp_path, kind, mark):
    for name in (mark, "data/dt=2030-02-01/a.parquet"):
        (tmp_path / "t" / name).parent.mkdir(parents=True)
        (tmp_path / "t" / name).write_text("x")
    for pattern in ("", "t", "t/data", "*/data/*/*.parquet", "t/data/dt=2030-02-01/a.parquet"):
        with pytest.raises(UserError, match=f"/t is an Apache {kind} table.*Export"):
            expand([str(tmp_path / pattern)])
