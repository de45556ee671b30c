"""A network's weights for other columns, against the network that they come from."""

from dataclasses import replace

import pytest
import torch

from clickmill.config.model import MODEL_KINDS, ModelConfig
from clickmill.labels import binary
from clickmill.modeling.networks.network import Network
from clickmill.modeling.networks.resizing import Resizing

KINDS = [kind for kind in MODEL_KINDS if kind != "custom"]
OLD = ("abc", "uvwx")


def logits(network, columns, zero=""):
    """Each column's values depend on its name alone. Those in ``zero`` are 0."""

    def values(name, *shape):
        drawn = torch.randn(32, *shape, generator=torch.Generator().manual_seed(ord(name)))
        return drawn * (name not in zero)

    dense = torch.stack([values(name, 2) for name in columns[0]] or [torch.empty(32, 0)], dim=2)
    embeddings = torch.stack([0.5 * values(name, 16) for name in columns[1]], dim=1)
    with torch.no_grad():
        return network.eval()({"dense": dense.flatten(1), "embeddings": embeddings})


def resized(kind, old_columns, columns, sharing=()):
    config = ModelConfig(kind=kind)
    torch.manual_seed(0)
    old = Network(config, *map(len, old_columns), [(binary.KIND, 0.1)])
    for parameter in old.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    new = Network(config, *map(len, columns))
    resizing = Resizing(config, old_columns[0], columns[0], old_columns[1], columns[1])
    resizing = replace(resizing, sharing=sharing)
    new.load_state_dict(resizing.weights(old.state_dict()))
    return old, new


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("old_columns", [OLD, ("", "u")])
@pytest.mark.parametrize("kind", KINDS)
def test_added_and_reordered_columns_change_no_score_and_can_be_learnt(kind, old_columns):
    columns = ("cdab", "yxuzvw")
    added = "".join({*columns[1]} - {*old_columns[1]})
    old, new = resized(kind, old_columns, columns)
    expected = logits(old, old_columns)
    assert expected.std() > 0.001
    torch.testing.assert_close(logits(new, columns, added), expected, atol=1e-4, rtol=0)

    # Either the table or the weights that read it must get a gradient at once.
    embeddings = torch.randn(8, 6, 16).index_fill(1, torch.tensor([0]), 0).requires_grad_()
    new({"dense": torch.randn(8, 8), "embeddings": embeddings}).sum().backward()
    first = (
        new.model.top[0].weight.grad[:, 32:64] if kind == "transformer" else embeddings.grad[:, 0]
    )
    assert first.abs().sum() > 0
    assert new.model.bottom[0].weight.grad[:, 1].abs().sum() > 0


@pytest.mark.parametrize("kind", ["dcn", "dlrm", "dlrm_projection"])
def test_a_dropped_column_counts_as_zeros(kind):
    columns = ("ac", "uwx")
    old, new = resized(kind, OLD, columns)
    torch.testing.assert_close(logits(new, columns), logits(old, OLD, zero="bv"))


@pytest.mark.parametrize("kind", KINDS)
def test_dropping_keeps_every_other_weight_and_its_optimizer_state(kind):
    old, new = resized(kind, OLD, ("ac", "uwx"))
    resizing = Resizing(ModelConfig(kind=kind), OLD[0], "ac", OLD[1], "uwx")
    state = resizing.optimizer_state({f"{n}.exp_avg": p.data for n, p in old.named_parameters()})
    for name, parameter in new.named_parameters():
        assert torch.isin(parameter, old.get_parameter(name)).all()
        assert torch.equal(state[f"{name}.exp_avg"], parameter)


@pytest.mark.parametrize("kind", KINDS)
def test_an_added_feature_on_an_old_table_changes_no_score(kind):
    columns = (OLD[0], "yxuzvw")
    sharing, *others = sorted({*columns[1]} - {*OLD[1]})
    old, new = resized(kind, OLD, columns, [sharing])
    torch.testing.assert_close(logits(new, columns, others), logits(old, OLD), atol=1e-4, rtol=0)
