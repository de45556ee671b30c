"""Encoders, networks and whole models without training, data files or TorchRec."""

import tomllib
from importlib.resources import files

import numpy as np
import torch

from clickmill.config.features import FeaturesConfig
from clickmill.config.model import MODEL_KINDS
from clickmill.config.recipe import Recipe
from clickmill.labels import binary
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.features.fitting import fit_dense
from clickmill.modeling.features.vocabulary import Vocabulary, build_lookup
from clickmill.modeling.networks.attention import AttendedList
from clickmill.modeling.networks.network import Network, Predictor
from clickmill.modeling.networks.position import PositionBias
from clickmill.modeling.quantization.dense_layers import Int8Linear, calibrate, convert
from clickmill.modeling.quantization.packing import pack
from clickmill.modeling.quantization.quantized_model import tables_module

KINDS = [kind for kind in MODEL_KINDS if kind != "custom"]
ENCODERS = ("vocabulary", "hash", "uniform", "pareto", "lists")
DENSE, SPARSE, TABLE_ROWS = 13, 26, 1000
TABLES = DENSE + SPARSE


def recipe(kind, dropout=0.1, **train):
    return Recipe.model_validate({"model": {"kind": kind, "dropout": dropout}, "train": train})


def mlperf():
    return Recipe.model_validate(
        tomllib.loads((files("clickmill") / "recipes" / "mlperf.toml").read_text())
    )


def raw_rows(count, slots=SPARSE):
    """Dense values and ids. Some of each are missing, and some ids are in no vocabulary."""
    random = torch.Generator().manual_seed(0)
    dense = torch.randint(-1, 300, (count, DENSE), generator=random).float()
    ids = torch.randint(-300, 2 * TABLE_ROWS, (count, slots), generator=random).clamp(min=-1)
    return dense.masked_fill(dense < 10, torch.nan), ids


def encoder(kind):
    """With ``lists`` or ``attention``, the last sparse feature has four slots."""
    tensors = fit_dense(raw_rows(500)[0].numpy().T, FeaturesConfig())
    tensors["list_slots"] = np.array([4] * (kind in ("lists", "attention")), np.int64)
    if kind == "attention":
        tensors["attended"] = np.array([SPARSE - 1])
    if kind == "hash":
        tensors["hash_moduli"] = np.full(SPARSE, TABLE_ROWS - 1)
    else:
        known = np.arange(1, TABLE_ROWS)
        tensors |= build_lookup([Vocabulary(known, known)] * SPARSE)
    if kind in ("uniform", "pareto"):
        tensors["multi_hot_rows"] = np.full(SPARSE, TABLE_ROWS)
        tensors["multi_hot_sizes"] = np.arange(SPARSE) % 16 + 1
        tensors["multi_hot_pareto"] = np.array([kind == "pareto"])
    return Encoder({name: torch.from_numpy(array) for name, array in tensors.items()})


def attending(kind, labels=1):
    """An encoder whose list has attention, and a network for it with position biases."""
    ids, kinds = encoder("attention"), [(binary.KIND, 0.5)] * labels
    attended = [AttendedList("seen", slots=4, place=SPARSE - 1, candidate=0, others=(1,))]
    network = Network(recipe(kind, dropout=0).model, DENSE, TABLES, kinds, attended=attended)
    network.position = PositionBias(labels)
    return ids, network


def predictor(kind, encoding="vocabulary", tables=("fp32",), dense="fp32"):
    """As it is exported. The tables take the given precisions in turn."""
    torch.manual_seed(0)
    config, ids = recipe(kind).model, encoder(encoding)
    network, dim = Network(config, DENSE, TABLES).eval(), config.embedding_dim
    packed = {each: pack(0.1 * torch.randn(TABLE_ROWS, dim), each) for each in tables}
    precisions = [tables[number % len(tables)] for number in range(TABLES)]
    lookup = tables_module(packed, [0] * TABLES, precisions, dim, ids.slot_tables())
    model = Predictor(ids, lookup, network)
    peaks = calibrate(network, lambda: model(*raw_rows(256, model.id_columns)))
    model.network = convert(network, dense, peaks, Int8Linear)
    return model.eval()
