"""A checkpoint belongs to its training under any key, and whatever settings were added since."""

from dataclasses import replace

import pytest

from clickmill import storage
from clickmill.config.train import TrainConfig
from clickmill.modeling.checkpoints.index import is_checkpoint, write_index
from clickmill.modeling.features import ENCODER_FILE
from clickmill.modeling.training.checkpointing.resuming import (
    adopt_stopped_training,
    checkpoint_name,
    checkpoint_template,
    resume_differences,
    stored_steps,
)
from clickmill.operations.recipes import load_recipe
from clickmill.storage.event_log import logged_events
from clickmill.storage.store import Spec, Store
from tests.pipeline import messages, run_stages


@pytest.fixture
def spec(tmp_path, clicks):
    outputs = run_stages(tmp_path / "store", clicks, until="features")
    inputs = {name: output.path for name, output in outputs.items()}
    return Spec("train", load_recipe(), str(tmp_path / "store"), str(tmp_path / "new"), inputs)


def with_train(spec, **settings):
    return replace(spec, recipe=spec.recipe.model_copy(update={"train": TrainConfig(**settings)}))


def test_a_setting_that_a_checkpoint_lacks_counts_as_its_default(spec, monkeypatch):
    with monkeypatch.context() as earlier:
        for section, setting in (("train", "label_weights"), ("data", "time_format")):
            kind = type(getattr(spec.recipe, section))
            earlier.setattr(kind, "unkeyed", kind.unkeyed | {setting})
        stored = checkpoint_template(spec)
    assert stored.training != checkpoint_template(spec).training
    assert resume_differences(spec, stored, checkpoint_template(spec)) == []
    used = with_train(spec, label_weights={"long": 2})
    assert resume_differences(used, stored, checkpoint_template(used)) == ["train.label_weights"]


def test_a_new_attempt_takes_over_only_the_same_stopped_training(spec):
    def stop_at_a_checkpoint(folder):
        checkpoint = storage.join(folder, checkpoint_name(7))
        encoder = storage.join(spec.inputs["features"], ENCODER_FILE)
        storage.copy(encoder, storage.join(checkpoint, ENCODER_FILE))
        write_index(checkpoint, checkpoint_template(spec))
        logged_events(folder).info("Begun.")
        raise InterruptedError

    with pytest.raises(InterruptedError):
        Store(spec.store).produce("train", "another-key", stop_at_a_checkpoint)
    adopt_stopped_training(with_train(spec, epochs=2))
    assert not is_checkpoint(spec.path(checkpoint_name(7)))
    adopt_stopped_training(spec)
    assert is_checkpoint(spec.path(checkpoint_name(7)))
    assert messages(spec.folder) == ["Begun."]


def test_it_takes_the_furthest_attempt_with_all_its_checkpoints_even_after_a_cut(spec, monkeypatch):
    def stop_after(*steps):
        def build(folder):
            for step in steps:
                checkpoint = storage.join(folder, checkpoint_name(step))
                encoder = storage.join(spec.inputs["features"], ENCODER_FILE)
                storage.copy(encoder, storage.join(checkpoint, ENCODER_FILE))
                progress = {"step": step, "best_step": steps[0]}
                write_index(checkpoint, replace(checkpoint_template(spec), progress=progress))
            raise InterruptedError

        return build

    def adopt(folder):
        adopt_stopped_training(replace(spec, folder=folder))
        held.append(stored_steps(folder))
        raise InterruptedError

    def cut_copy(source, target, copy=storage.copy):
        if "step-5" in source:
            raise InterruptedError
        copy(source, target)

    held = []
    for key, build in {"b": stop_after(3), "c": stop_after(5, 7, 9)}.items():
        with pytest.raises(InterruptedError):
            Store(spec.store).produce("train", key, build)
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):  # noqa: PT012
        patch.setattr(storage, "copy", cut_copy)
        Store(spec.store).produce("train", "a", adopt)
    with pytest.raises(InterruptedError):
        Store(spec.store).produce("train", "a", adopt)
    assert held == [[9, 7, 5]]
