import numpy as np
import pytest

from clickmill.core.errors import GateError
from clickmill.modeling.export.parity import Reference
from clickmill.modeling.quantization.quantized_model import Precisions
from clickmill.schema.rows import Rows

ROWS = Rows(np.zeros(4), np.zeros((4, 13), np.float32), np.zeros((4, 26), np.int64))


def right(dense, ids):
    return np.full(len(ids), 0.25)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda dense, ids: right(dense, ids) + 1e-3 * (ids[:, 0] < 0),
        lambda dense, ids: right(dense, ids) + 1e-3 * (ids[:, 0] > 0),
        lambda dense, ids: right(dense, ids) + 1e-3 * (len(ids) == 1),
        lambda dense, ids: right(dense, ids) + dense[:, 0],
        lambda dense, ids: np.full(max(len(ids), 1), 0.25),
    ],
)
@pytest.mark.parametrize("dense", ["fp32", "int8"])
def test_the_parity_check_stops_a_file_that_scores_differently(wrong, dense):
    reference = Reference.of(right, ROWS, dense)
    assert reference.check(right, "model.pt") == 0
    with pytest.raises(GateError, match=r"model\.pt does not score like"):
        reference.check(wrong, "model.pt")


def test_a_model_far_from_its_checkpoint_is_stopped():
    with pytest.raises(GateError, match="does not score like the trained"):
        Reference.of(right, ROWS, "fp32").check_drift(
            np.full(4, 0.35), Precisions(("int8",), "fp32")
        )
