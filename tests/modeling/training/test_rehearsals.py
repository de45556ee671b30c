import pytest

from clickmill.core.errors import Preempted
from tests.modeling.training.kinks import compares_roundings, relu
from tests.modeling.training.plain_torch import plain_losses

#: Each pass has 4 steps. The second epoch's losses show the averaged tables.
REHEARSED = ("train.batch_size=4000", "train.rehearsals=3", "train.epochs=2")
MIXED = 'train.sharding={C1="column_wise", C2="data_parallel", C3="row_wise"}'


@compares_roundings
def test_they_match_plain_torch_and_are_not_validated(train):
    run = train("1x2", *REHEARSED, "train.validate_every=3")
    inputs = run.spec.inputs
    plain = plain_losses(inputs["preprocess"], inputs["features"], run.spec.recipe, relu)
    assert len(plain) == 20
    assert run.losses == pytest.approx(plain, abs=1e-5)
    validated = [line.split(":")[0] for line in run.messages.splitlines() if "AUC" in line]
    assert validated == ["Step 15", "Step 16", "Step 18", "Step 20"]


@pytest.mark.parametrize("step", [10, *(pytest.param(n, marks=pytest.mark.long) for n in (8, 16))])
def test_they_resume_bit_for_bit(train, tmp_path, step):
    settings = (*REHEARSED, MIXED, "train.keep_best=false")
    whole = train.undisturbed("1x2", *settings)
    with pytest.raises(Preempted, match=f"saved step {step}"):
        train("1x2", *settings, folder=tmp_path, stop_at=step - 1)
    resumed = train("1x2", *settings, folder=tmp_path)
    assert resumed.losses == whole.losses
    assert resumed.checkpoint.index == whole.checkpoint.index
    assert all(
        "rehearsal_sum" not in whole.checkpoint.chunk(c) for c in whole.checkpoint.index.chunks
    )


@compares_roundings
def test_their_sums_move_to_other_ranks(train, tmp_path):
    with pytest.raises(Preempted, match="saved step 10"):
        train("1x2", *REHEARSED, 'train.sharding={"*"="row_wise"}', folder=tmp_path, stop_at=9)
    resumed = train("1x1", *REHEARSED, folder=tmp_path)
    assert resumed.losses == pytest.approx(train("1x1", *REHEARSED).losses, abs=1e-5)


def test_a_warm_start_keeps_its_tables(train):
    parent = f"train.warm_start={train.undisturbed('1x1').checkpoint.folder}"
    run = train("1x1", parent, "train.only_new_rows=false", "train.rehearsals=3")
    assert (run.result["rehearsals"], run.result["steps"]) == (0, 32)
