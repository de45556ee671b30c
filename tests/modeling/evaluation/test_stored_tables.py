"""A checkpoint's chunks, however they are cut, against the plain tables that they came from."""

from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from benchmarks.untrained import write_tables, write_untrained
from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import DamagedError
from clickmill.core.events import Events
from clickmill.modeling.checkpoints import tensors
from clickmill.modeling.checkpoints.tensors import (
    Checkpoint,
    TablePart,
    from_int8,
    to_int8,
    write_compact_chunk,
)
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.quantization.packing import pack
from clickmill.modeling.quantization.quantized_model import Precisions, map_tables, write_quantized
from clickmill.schema.columns import Schema
from tests.pipeline import table_blocks

SIZES, DIM = {"a": 150, "tags": 61}, 10
SCHEMA = Schema.of("click", ("x",), ("a",), (("tags", 3),))
#: The bytes of a chunk, and where rows and columns are cut between ranks.
LAYOUTS = {
    "whole": (2**20, (), ()),
    "rows": (280, (1, 2, 3, 40), ()),
    "columns": (280, (), (3, 4)),
}


def stored(folder, layout, compact=False):
    """A checkpoint, and the tables that it stands for."""
    chunk_bytes, row_cuts, column_cuts = LAYOUTS[layout]
    encoder = {"hash_moduli": np.array([*SIZES.values()]) - 1, "list_slots": np.array([3])}
    encoder |= dict.fromkeys(("mean", "scale"), np.ones(1, np.float32))
    recipe, folder = parse_recipe({"model": {"embedding_dim": DIM}}), str(folder)
    index = write_untrained(folder, recipe, SCHEMA, encoder, SIZES).index
    plain, parts = [torch.randn(size, DIM) for size in SIZES.values()], []
    for number, (name, size) in enumerate(SIZES.items()):
        cuts = pairwise((0, *row_cuts, size)), pairwise((0, *column_cuts, DIM))
        for (top, bottom), (left, right) in product(*cuts):
            held = plain[number][top:bottom, left:right]
            parts.insert(0, TablePart(name, number, top, left, held.clone(), held.square()))
            if compact:
                held.copy_(from_int8(**to_int8(held)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "CHUNK_BYTES", chunk_bytes)
        chunks = tuple(write_tables(folder, parts))
    if compact:
        chunks = tuple(write_compact_chunk(folder, folder, chunk) for chunk in chunks)
    return Checkpoint(folder, replace(index, chunks=chunks, compact=compact)), plain


@pytest.fixture(scope="module", params=[*product(LAYOUTS, (False, True))], ids=str)
def case(request, tmp_path_factory):
    return stored(tmp_path_factory.mktemp("chunks"), *request.param)


def test_lookups_give_the_plain_tables_rows(case):
    checkpoint, (a, tags) = case
    tables = load_model(checkpoint).tables
    indices = torch.cat([torch.randperm(150)[:, None], torch.arange(450).view(150, 3) % 61], dim=1)
    expected = torch.cat([a[indices[:, :1]], tags[indices[:, 1:]]], dim=1)
    for rows in (150, 1, 0):
        assert torch.equal(tables(indices[:rows]), expected[:rows])
    for outside in (-1, 61):
        with pytest.raises(IndexError, match="outside its table"):
            tables(torch.tensor([[0, 0, outside, 0]]))


def test_any_rectangle_is_filled(case):
    checkpoint, plain = case
    with_state = not checkpoint.index.compact
    for top, bottom, left, right in ((0, 150, 0, DIM), (2, 47, 3, 4), (149, 150, 2, 9)):
        expected = plain[0][top:bottom, left:right]
        part = TablePart("a", 0, top, left, *torch.zeros(2, *expected.shape))
        checkpoint.fill(part, with_state)
        assert torch.equal(part.weight, expected)
        assert torch.equal(part.state, expected.square() * with_state)
    blocks = table_blocks(checkpoint)
    assert torch.equal(torch.cat(blocks), torch.cat(plain))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_blocks_quantized_side_by_side_are_the_plain_tables_quantized(case, tmp_path, precision):
    checkpoint, plain = case
    plan = Precisions((precision,) * len(SIZES), "fp32")
    write_quantized(checkpoint, plan, {}, str(tmp_path), Events())
    written = map_tables(str(tmp_path), plan.tables)[precision]
    torch.testing.assert_close(written, pack(torch.cat(plain), precision), rtol=0, atol=0)


def test_a_lookup_takes_as_many_calls_with_many_chunks_as_with_one(tmp_path):
    class Calls(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, arguments=(), keywords=None):
            self.count += 1
            return function(*arguments, **keywords or {})

    counts = []
    for layout in ("whole", "rows"):
        tables = load_model(stored(tmp_path / layout, layout)[0]).tables
        with Calls() as calls:
            tables(torch.arange(240).view(60, 4) % 61)
        counts.append(calls.count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("damage", ["state", "weight", "header", "cut"])
def test_scoring_verifies_the_weights_and_reads_nothing_else(tmp_path, damage):
    checkpoint, plain = stored(tmp_path, "whole")
    chunk = next(each for each in checkpoint.index.chunks if each.table == "a")
    content = bytearray((tmp_path / chunk.file).read_bytes())
    if damage == "cut":
        content.pop()
    else:
        content[{"state": -plain[0].nbytes - 1, "weight": -1, "header": 8}[damage]] ^= 1
    (tmp_path / chunk.file).write_bytes(content)
    with pytest.raises(DamagedError, match="does not match its checksum"):
        checkpoint.chunk(chunk)
    if damage == "state":
        assert torch.equal(checkpoint.read_block(0, 0, SIZES["a"]).weight, plain[0])
    else:
        with pytest.raises(DamagedError, match="does not match its checksum"):
            load_model(checkpoint)
