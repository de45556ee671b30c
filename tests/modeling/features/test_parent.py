"""Which changes of settings a warm start refuses."""

import shutil

import pytest

from clickmill.config.features import FeaturesConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.modeling.checkpoints.index import Index, read_index, write_index
from clickmill.modeling.features import ENCODER_FILE, stage
from clickmill.operations.recipes import load_recipe
from clickmill.storage.store import Spec
from tests.pipeline import run_stages


class LaterFeatures(FeaturesConfig):
    """The section as a later release might have it."""

    stemmed: tuple[str, ...] = ()


def test_only_a_used_setting_that_gives_indices_their_meaning_is_refused(tmp_path, clicks):
    outputs = run_stages(tmp_path / "store", clicks, until="features")
    first = outputs["features"].manifest
    index = Index(
        training="",
        recipe={"features": FeaturesConfig().keyed()},
        sources={},
        progress={"whole_epoch": True},
        files={ENCODER_FILE: first["encoder_checksum"]},
        chunks=(),
        **{key: first[key] for key in ("schema", "tables", "trained_on")},
    )
    write_index(str(tmp_path), index)
    shutil.copy(f"{outputs['features'].path}/{ENCODER_FILE}", tmp_path)
    recipe = load_recipe(settings=[f"train.warm_start={tmp_path}", "train.only_new_rows=false"])

    def warm_start(**settings):
        later = recipe.model_copy(update={"features": LaterFeatures(**settings)})
        inputs = {"preprocess": outputs["preprocess"].path}
        spec = Spec("features", later, str(tmp_path / "store"), str(tmp_path / "second"), inputs)
        return stage.run(spec, Events())

    assert warm_start(min_count=5).warm_start == read_index(str(tmp_path)).checksum
    with pytest.raises(UserError, match=r"another features\.stemmed\. Change"):
        warm_start(stemmed=["C1"])
    with pytest.raises(UserError, match=r"another features\.number_buckets\. Change"):
        warm_start(number_buckets=8, max_ids=10)
