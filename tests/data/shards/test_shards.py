"""Reading many shards from a local disk."""

import os

import psutil
import pyarrow as pa
import pytest

from benchmarks.scale.data import link_shards
from clickmill.core.errors import DamagedError, UserError
from clickmill.data.shards.blocks import Shards, write_shard
from clickmill.data.shards.row_sets import RowSet, Selection
from clickmill.data.shards.sampler import Sampler
from clickmill.schema.rules import RowRule
from clickmill.storage.store import Manifests
from tests.pipeline import run_stages


@pytest.fixture(scope="module")
def real(tmp_path_factory, clicks):
    return Manifests.of(run_stages(tmp_path_factory.mktemp("store"), clicks, until="preprocess"))


def test_the_kernel_is_told_of_each_block_s_bytes_once(real, monkeypatch):
    shards, advised = Shards.of(real), []
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *advice: advised.append(advice))
    mapping = shards.read(0)["label"].buffers()[1]
    while mapping.parent is not None:
        mapping = mapping.parent
    assert mapping.size == os.path.getsize(f"{shards.folder}/{shards.shard_of[0].path}")
    for block in range(len(shards)):
        advised.clear()
        shards.prefetch([block, block])
        shards.prefetch([block])
        _, (start, count, advice) = advised
        assert (advice, count < mapping.size / 4) == (os.POSIX_FADV_WILLNEED, True)
        for buffer in filter(None, shards.read(block).to_struct_array().buffers()):
            assert start <= buffer.address - mapping.address <= start + count - buffer.size


def test_a_lane_finds_its_shard_still_open_and_holds_no_descriptor(real, tmp_path, monkeypatch):
    shards, opened, open_map = (
        Shards.of(link_shards(real, tmp_path / "many", 3000, 1)),
        [],
        pa.memory_map,
    )
    monkeypatch.setattr(pa, "memory_map", lambda path: opened.append(path) or open_map(path))
    rows = RowSet(shards, Selection(RowRule({})), shards.block_rows)
    # 256 lanes, whose windows are so short that the second lies in the same block as the first.
    rounds = Sampler(rows, 8192, seed=0, window_rows=32).rounds(0, 20, 0, 1)
    descriptors = psutil.Process().num_fds()
    for _ in rounds:
        assert psutil.Process().num_fds() < descriptors + 20
    assert len(opened) == len(set(opened)) > 256


def test_a_shard_that_is_gone_or_cut_off_is_named(real, tmp_path):
    shards = Shards.of(link_shards(real, tmp_path / "one", 1, 1))
    (tmp_path / "one" / "0.arrow").unlink()
    for content in (None, b"", b"ARROW1"):
        if content is not None:
            (tmp_path / "one" / "0.arrow").write_bytes(content)
        shards.prefetch([])
        shards.prefetch([0])
        with pytest.raises(DamagedError, match=r"0\.arrow is (missing|damaged)"):
            shards.read(0)


def test_a_later_release_s_shard_is_refused(real, tmp_path, monkeypatch):
    shards = Shards.of(link_shards(real, tmp_path / "one", 1, 1))
    batch, path = Shards.of(real).read(0), tmp_path / "one" / "0.arrow"
    path.unlink()
    with monkeypatch.context() as later:
        later.setattr("clickmill.data.shards.blocks.FORMAT_VERSION", 2)
        write_shard(str(path), batch)
    with pytest.raises(UserError, match=r"0\.arrow has format version 2"):
        shards.read(0)
