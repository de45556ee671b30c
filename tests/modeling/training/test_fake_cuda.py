"""Every forward pass on fake CUDA tensors, which refuse a CPU tensor and any read of a value."""

from contextlib import contextmanager, nullcontext
from itertools import cycle
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from clickmill.modeling.networks.network import Network, Objective
from clickmill.modeling.quantization.packing import PRECISIONS
from clickmill.modeling.training.batches import Batch
from clickmill.modeling.training.local.gpu import StaticUpdate
from clickmill.modeling.training.local.local_model import LocalTables
from clickmill.modeling.training.validation import DeviceCounts
from clickmill.schema.columns import TableSpec
from tests import made_up

CUDA, ROWS = torch.device("cuda:0"), 8


def fake(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=CUDA)


@contextmanager
def on_fake_cuda(model):
    """As ``model.to("cuda")``, this leaves a tensor behind that is neither weight nor buffer."""
    # Autocast would otherwise switch itself off for lack of a GPU.
    unavailable = mock.patch(
        "torch.cuda.amp.common.amp_definitely_not_available", return_value=False
    )
    supported = mock.patch("torch.cuda.is_bf16_supported", return_value=True)
    with unavailable, supported, FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for module in model.modules():
            for held in (module._parameters, module._buffers):
                held |= {k: fake(*t.shape, dtype=t.dtype) for k, t in held.items() if t is not None}
        yield


def raw_rows(encoder):
    return fake(ROWS, made_up.DENSE), fake(ROWS, len(encoder.in_list), dtype=torch.int64)


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("kind", made_up.KINDS)
def test_the_head_networks_and_loss(kind, bf16):
    from clickmill.modeling.training.sharded.rec import KeyedTensor
    from clickmill.modeling.training.sharded.sharded_model import Head

    recipe = made_up.recipe(kind, embedding_l2=0 if bf16 else 0.1)
    network, dim = Network(recipe.model, made_up.DENSE, made_up.TABLES), recipe.model.embedding_dim
    keys = [f"t{number}" for number in range(made_up.TABLES)]
    encoder = made_up.encoder("vocabulary")
    head = Head(network, Objective(network, recipe, bf16), encoder, keys, dim)
    with on_fake_cuda(head):
        values = fake(ROWS, len(keys) * dim, dtype=torch.bfloat16 if bf16 else torch.float32)
        pooled = KeyedTensor(keys[::-1], [dim] * len(keys), values)
        for training in (True, False):
            batch = Batch(*raw_rows(encoder), *fake(2, ROWS))
            results = head.train(training)(batch, fake(ROWS, 2 * made_up.DENSE), pooled)
            assert {(each.device, each.dtype) for each in results} == {(CUDA, torch.float32)}
        DeviceCounts(CUDA).add(fake(ROWS), results[2].sigmoid(), fake(ROWS))


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
def test_attention_and_position_biases(bf16):
    encoder, network = made_up.attending("dcn")
    objective = Objective(network, made_up.recipe("dcn", embedding_l2=0.1), bf16)
    with on_fake_cuda(torch.nn.ModuleList([encoder, objective])):
        rows, bags = raw_rows(encoder), fake(ROWS, len(encoder.bag_slots), 16)
        inputs = encoder.inputs_of_bags(encoder(*rows)[0], bags, *rows)
        results = objective(inputs, *fake(2, ROWS), fake(ROWS, dtype=torch.int64))
    assert {(each.device, each.dtype) for each in results} == {(CUDA, torch.float32)}


@pytest.mark.parametrize("encoding", made_up.ENCODERS)
def test_the_encoder_and_its_bags(encoding):
    from clickmill.modeling.training.sharded.sharded_model import Inputs

    encoder = made_up.encoder(encoding)
    inputs = Inputs(encoder, [f"t{number}" for number in range(made_up.TABLES)])
    # Lists of varying length need one read, of each table's number of indices.
    counted = mock.patch("torch._subclasses.FakeTensor.tolist", lambda t: [ROWS] * len(t))
    with on_fake_cuda(inputs), counted if inputs.ragged else nullcontext():
        dense, bags = inputs(Batch(*raw_rows(encoder), *fake(2, ROWS)))
        assert {each.device for each in (dense, bags.values(), bags.lengths())} == {CUDA}
        assert sum(bags.length_per_key()) == len(bags.values())


@pytest.mark.parametrize(
    ("encoding", "optimizer"),
    [*zip(made_up.ENCODERS, cycle(("rowwise_adagrad", "adagrad", "sgd")))],
)
def test_the_local_lookup_and_update(encoding, optimizer):
    config, encoder = (
        made_up.recipe("dcn", table_optimizer=optimizer).train,
        made_up.encoder(encoding),
    )
    specs = [TableSpec("", made_up.TABLE_ROWS, 16, (), slots) for slots in encoder.feature_slots]
    tables = LocalTables(config, specs, encoder, torch.device("cpu"))
    with on_fake_cuda(encoder):
        held = {k: t for k, t in vars(tables).items() if isinstance(t, torch.Tensor)}
        vars(tables).update({k: fake(*t.shape, dtype=t.dtype) for k, t in held.items()})
        rows = tables.rows(encoder(*raw_rows(encoder))[1])
        sums = tables.look_up(rows)
        StaticUpdate(tables, config, 1e-8, compiled=False)(rows, sums.bfloat16(), fake(1).sum())
    assert (sums.device, sums.shape) == (CUDA, (ROWS, made_up.TABLES, 16))


@pytest.mark.parametrize(
    ("kind", "encoding", "dense"),
    [*zip(made_up.KINDS, cycle(made_up.ENCODERS), cycle(("int8", "bf16", "fp32")))],
)
def test_the_exported_model(kind, encoding, dense):
    model = made_up.predictor(kind, encoding, PRECISIONS, dense)
    with on_fake_cuda(model):
        scores = model(*raw_rows(model.encoder))
    assert (scores.device, scores.shape) == (CUDA, (ROWS,))


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda values: values * values.sum().item(), "_local_scalar_dense"),
        (lambda values: values + torch.ones(values.shape), "different devices|same device"),
    ],
    ids=["item", "CPU tensor"],
)
def test_a_mistake_is_refused(mistake, complaint):
    model = made_up.predictor("dcn")
    model.network.register_forward_hook(lambda module, inputs, logits: mistake(logits))
    with on_fake_cuda(model), pytest.raises(RuntimeError, match=complaint):
        model(*raw_rows(model.encoder))
