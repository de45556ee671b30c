import pytest
import torch
from torch import nn

from clickmill import fbgemm
from clickmill.config.model import ModelConfig
from clickmill.modeling.networks import MODELS
from clickmill.modeling.networks.network import Network

BUILT_IN = [kind for kind in MODELS if kind != "custom"]
NUMBERS, TABLES, DIM = 3, 4, 8


def network(kind, **settings):
    torch.manual_seed(0)
    return Network(ModelConfig(kind=kind, embedding_dim=DIM, **settings), NUMBERS, TABLES).eval()


def inputs(rows):
    return torch.randn(rows, 2 * NUMBERS), torch.randn(rows, TABLES, DIM)


def named(dense, embeddings):
    return {"dense": dense, "embeddings": embeddings}


@pytest.mark.parametrize("kind", ["dlrm", "dlrm_projection", "dcn"])
def test_torchrec_s_weights_give_torchrec_s_logits(kind):
    fbgemm.prepare()
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.models import dlrm

    sizes = {"projection_layers_1": [20, 24], "projection_layers_2": [40], "cross_rank": 5}
    ours = network(kind, bottom_layers=[12], top_layers=[32, 16], cross_layers=3, **sizes).model
    keys = [f"t{number}" for number in range(TABLES)]
    tables = [EmbeddingBagConfig(50, DIM, name=key, feature_names=[key]) for key in keys]
    common = (EmbeddingBagCollection(tables), 2 * NUMBERS, [12, DIM], [32, 16, 1])
    theirs = {
        "dlrm": lambda: dlrm.DLRM(*common),
        "dlrm_projection": lambda: dlrm.DLRM_Projection(*common, [20, 24], [40]),
        "dcn": lambda: dlrm.DLRM_DCN(*common, 3, 5),
    }[kind]()
    for weight in theirs.parameters():
        nn.init.normal_(weight, std=0.25)

    interaction = [*theirs.inter_arch.parameters()]
    if kind == "dcn":
        cross = theirs.inter_arch.crossnet
        layers = zip(cross.V_kernels, cross.W_kernels, cross.bias, strict=True)
        interaction = [weight for layer in layers for weight in layer]
    given = [*theirs.dense_arch.parameters(), *interaction, *theirs.over_arch.parameters()]
    ours.load_state_dict(dict(zip(ours.state_dict(), given, strict=True)))

    dense, ids = torch.randn(64, 2 * NUMBERS), torch.randint(50, (TABLES * 64,))
    sparse = KeyedJaggedTensor(keys, ids, lengths=torch.ones_like(ids))
    expected = theirs(dense, sparse).squeeze(1)
    assert expected.std() > 0.01
    torch.testing.assert_close(ours(dense, theirs.sparse_arch(sparse)), expected, rtol=0, atol=1e-5)


def test_attention_is_torch_s():
    ours = network("transformer", transformer_width=48).model.blocks[0].attention
    theirs, tokens = (
        nn.MultiheadAttention(48, 3, batch_first=True),
        torch.randn(7, len(ours.key_bias), 48),
    )
    theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key.weight, ours.value.weight])
    theirs.in_proj_bias.data = torch.cat([ours.query.bias, torch.zeros(48), ours.value.bias])
    theirs.out_proj.load_state_dict(ours.output.state_dict())
    torch.testing.assert_close(ours(tokens), theirs(tokens, tokens, tokens)[0])


def test_fcn_s_orders_grow_linearly_and_exponentially():
    """Without the mask's normalisation, each branch is a polynomial of a known degree."""
    model = network("fcn", cross_layers=3).model.double()
    for layer in (*model.linear, *model.exponential):
        nn.init.zeros_(layer.norm.weight)
        nn.init.ones_(layer.norm.bias)
    dense, embeddings = (tensor.double() for tensor in inputs(1))
    degrees = (model(dense, 1e7 * embeddings) / model(dense, 1e6 * embeddings)).log10()
    assert degrees[0].tolist() == pytest.approx([4, 8], abs=0.01)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("kind", BUILT_IN)
def test_every_runtime_scores_a_row_alike_in_any_batch(kind):
    model, (dense, embeddings) = network(kind, dropout=0.2), inputs(9)
    batch = {0: torch.export.Dim("batch")}
    exported = torch.export.export(
        model, (named(*inputs(4)),), dynamic_shapes=(named(batch, batch),)
    ).module()
    expected = model(named(dense, embeddings))
    assert expected.shape == (9,)
    for runtime in (model, torch.jit.script(model), exported):
        for rows in (0, 1, 9):
            torch.testing.assert_close(
                runtime(named(dense[:rows], embeddings[:rows])), expected[:rows]
            )


@pytest.mark.parametrize("kind", BUILT_IN)
def test_training_compiles_as_one_graph_that_reaches_every_weight(kind):
    model = network(kind, dropout=0.2).train()
    torch.compile(model, backend="eager", fullgraph=True)(named(*inputs(32))).sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters())


def test_projections_must_end_in_whole_vectors():
    with pytest.raises(ValueError, match="end projection_layers_2 with a multiple of embedding_"):
        network("dlrm_projection", projection_layers_2=[12])
