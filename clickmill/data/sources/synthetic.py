"""Generated click logs in Criteo's format, for the demo, tests and benchmarks.

Every file is drawn from one hidden model, so that several files can be the days of one feed.
"""

import os
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
from isal import igzip

from clickmill import storage
from clickmill.core.errors import UserError

# fmt: off
#: Distinct ids in each of C1…C26, as in Criteo's Kaggle data.
CARDINALITIES = (
    1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194,
    27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572,
)
_IDS_MISSING = (
    0, 0, 0.03, 0.03, 0, 0.12, 0, 0, 0, 0, 0, 0.03, 0,
    0, 0, 0.03, 0, 0, 0.44, 0.44, 0.03, 0.76, 0, 0.03, 0.44, 0.44,
)
_NUMBERS_MISSING = (0.45, 0, 0.2, 0.2, 0.03, 0.2, 0.04, 0, 0.04, 0.45, 0.04, 0.77, 0.2)
# The logarithm of a dense feature is logistic, with this centre and scale.
_CENTRES = (0.3, 1.8, 1.9, 1.5, 7.8, 3.4, 1.4, 1.9, 3.6, 0.0, 0.6, -0.3, 1.5)
_SCALES = (0.7, 1.2, 0.8, 0.5, 1.1, 0.9, 0.9, 0.5, 0.8, 0.3, 0.5, 0.7, 0.5)
_LOWEST = (0, -3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
_NUMBER_EFFECTS = (1.1, 0.2, -0.3, 0.3, -0.9, -1.1, 0.9, 0, 0.2, 0.6, 1.1, 0.4, -0.9)
# fmt: on

#: Columns, counted from 0, whose ids act together in a way that neither shows alone.
INTERACTIONS = ((8, 16), (13, 22), (5, 19), (1, 7))
_INTERACTION_EFFECT = 0.55
# Much of the signal lies in the small columns, so that a few thousand rows are enough to learn.
_ID_EFFECTS = np.where(np.array(CARDINALITIES) < 100, 0.8, 0.25)
_BIAS = -2.76  # Gives a click rate of 25%.

_NUMBERS, _IDS = len(_CENTRES), len(CARDINALITIES)
_LARGEST_NUMBER = 9_999_999
_BLOCK_ROWS = 1024


def write_criteo(path: str | os.PathLike[str], rows: int, seed: int = 0, day: int = 0) -> None:
    """Write labelled rows as Criteo TSV, gzipped if the path ends in ``.gz``.

    The seed and the day choose the rows. The same arguments give the same bytes, and a shorter
    file holds the first rows of a longer one.
    """
    for name, value in {"rows": rows, "seed": seed, "day": day}.items():
        if value < 0:
            raise UserError(f"Cannot generate {path} with {name}={value}; give 0 or more.")
    location = os.path.abspath(path)
    with storage.create(location) as file:
        is_gzip = location.endswith(".gz")
        # Without a name and a time in its header, the gzip file depends on the rows alone.
        with igzip.IGzipFile("", "wb", 1, file, mtime=0) if is_gzip else nullcontext(file) as out:
            out.writelines(_blocks(rows, seed, day))


def _blocks(rows: int, seed: int, day: int) -> Iterator[bytes]:
    generator = np.random.Generator(np.random.PCG64([seed, day]))
    widths = np.cumsum([_NUMBERS, _NUMBERS, _IDS, _IDS])
    for start in range(0, rows, _BLOCK_ROWS):
        draws = generator.random((min(_BLOCK_ROWS, rows - start), widths[-1] + 1))
        for_numbers, number_gaps, for_ids, id_gaps, for_clicks = np.split(draws, widths, axis=1)
        has_number, has_id = number_gaps >= _NUMBERS_MISSING, id_gaps >= _IDS_MISSING

        spread = np.log((for_numbers + 1e-12) / (1 - for_numbers))
        numbers = np.minimum(np.exp(_CENTRES + _SCALES * spread), _LARGEST_NUMBER)
        # Zipf's law: the id of rank r comes about 1/r as often as the first.
        ranks = np.exp(for_ids * np.log1p(CARDINALITIES)).astype(np.uint32)
        ids = _scramble(ranks + (np.arange(_IDS, dtype=np.uint32) << 24))

        logits = _logits(np.tanh(spread / 2) * has_number, ids, has_id)
        clicks = for_clicks[:, 0] < 1 / (1 + np.exp(-logits))
        decimals = _decimal(numbers.astype(np.int64) + _LOWEST) * has_number
        hexadecimals = np.frombuffer(ids.astype(">u4").tobytes().hex().encode(), "<u8")
        yield _text(clicks, decimals, hexadecimals.reshape(ids.shape) * has_id)


def _logits(levels: np.ndarray, ids: np.ndarray, has_id: np.ndarray) -> np.ndarray:
    """The hidden model. An id's weights are read from its own bits, so no table is needed."""
    weights = ((ids >> 16) / 2**15 - 1) * has_id
    logits = _BIAS + (levels * _NUMBER_EFFECTS).sum(1) + (weights * _ID_EFFECTS).sum(1)
    for pair in INTERACTIONS:
        signs = ((ids[:, pair] & 1) * 2.0 - 1) * has_id[:, pair]
        logits += _INTERACTION_EFFECT * signs[:, 0] * signs[:, 1]
    return logits


def _scramble(values: np.ndarray) -> np.ndarray:
    """MurmurHash3's finalizer, which is one-to-one on 32 bits."""
    values = (values ^ (values >> 16)) * np.uint32(0x85EBCA6B)
    values = (values ^ (values >> 13)) * np.uint32(0xC2B2AE35)
    return values ^ (values >> 16)


def _text(clicks: np.ndarray, numbers: np.ndarray, ids: np.ndarray) -> bytes:
    """Join fields into lines. Each is 8 bytes of text, padded with zeros, which are dropped."""
    fields = np.empty((len(clicks), 1 + _NUMBERS + _IDS), [("text", "<u8"), ("end", "u1")])
    fields["text"][:, 0] = ord("0") + clicks
    fields["text"][:, 1 : 1 + _NUMBERS] = numbers
    fields["text"][:, 1 + _NUMBERS :] = ids
    fields["end"] = ord("\t")
    fields["end"][:, -1] = ord("\n")
    return fields.tobytes().translate(None, b"\0")


def _decimal(numbers: np.ndarray) -> np.ndarray:
    """A sign and up to seven digits, as the bytes of a little-endian word."""
    text = np.zeros((*numbers.shape, 8), np.uint8)
    text[..., 0] = (numbers < 0) * ord("-")
    rest = np.abs(numbers).astype(np.uint32)
    for place in range(7, 0, -1):
        higher = rest // 10
        text[..., place] = (rest - higher * 10 + ord("0")) * ((rest > 0) | (place == 7))
        rest = higher
    return text.view("<u8")[..., 0]
