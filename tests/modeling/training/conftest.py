import itertools
from dataclasses import dataclass

import pytest

from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.operations.recipes import load_recipe
from clickmill.storage.store import Spec
from tests.modeling.training import ranks
from tests.pipeline import losses, messages, run_stages

#: 16,000 training rows make 32 steps, and the last has 35 rows: fewer than one rank's part.
BASE = ("train.batch_size=515", "train.precision=fp32", "launch.device=cpu")


@dataclass
class Run:
    spec: Spec
    result: dict

    @property
    def losses(self):
        return losses(self.spec.folder)

    @property
    def messages(self):
        return "\n".join(messages(self.spec.folder))

    @property
    def checkpoint(self):
        return Checkpoint.open(self.spec.path(self.result["checkpoint"]))


class Trainer:
    """Runs the train stage on standing ranks of a given shape, such as "1x2"."""

    def __init__(self, factory, clicks):
        self._clicks = clicks
        self._root, self._numbers = factory.mktemp("training"), itertools.count()
        self._ranks, self._done = {}, {}
        self.smooth_relu = False

    def ranks(self, shape):
        if shape not in self._ranks or self._ranks[shape].closed:
            nodes, procs = map(int, shape.split("x"))
            self._ranks[shape] = ranks.Ranks(nodes, procs)
        return self._ranks[shape]

    def spec(self, shape, *settings, folder=None, data=None, base=BASE):
        data = data or self._clicks
        settings = (*base, *settings, *self.ranks(shape).settings)
        outputs = run_stages(self._root, data, *settings, until="features")
        inputs = {name: output.path for name, output in outputs.items()}
        folder = folder or self._root / f"attempt-{next(self._numbers)}"
        fitted = Spec.read(f"{inputs['features']}/spec.json")
        recipe = load_recipe(None, [str(data)], settings)
        return Spec("train", recipe, str(self._root), str(folder), inputs, fitted.sources)

    def __call__(self, shape, *settings, stop_at=None, step="one thread", **places):
        spec = self.spec(shape, *settings, **places)
        return Run(spec, self.ranks(shape).call(ranks.train, spec, stop_at, self.smooth_relu, step))

    def undisturbed(self, shape, *settings, **options):
        key = (shape, settings, self.smooth_relu, *options.items())
        if key not in self._done:
            self._done[key] = self(shape, *settings, **options)
        return self._done[key]

    def close(self):
        for each in self._ranks.values():
            each.close()


@pytest.fixture(scope="package")
def train(tmp_path_factory, clicks):
    trainer = Trainer(tmp_path_factory, clicks)
    yield trainer
    trainer.close()


@pytest.fixture
def with_smooth_relu(train, monkeypatch):
    monkeypatch.setattr(train, "smooth_relu", True)
