"""DLRM at NVIDIA's sizes on one GPU: the local back end beside eager PyTorch, and TorchRec."""

import argparse
import itertools
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import product
from benchmarks.baseline.racing import Race, Rates, steps_per_second
from benchmarks.comparison import Comparison, Figure, report
from benchmarks.processes import in_new_process
from benchmarks.scale.data import link_shards
from benchmarks.stages import run_stages
from benchmarks.workload import Architecture
from clickmill import storage
from clickmill.config.recipe import Recipe, parse_recipe
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.resources import cores, keep_compiled_code, total_memory
from clickmill.data.sources.synthetic import CARDINALITIES, write_criteo
from clickmill.formats.manifests import to_record
from clickmill.modeling.features import stage as features
from clickmill.modeling.features.encoder import load_encoder
from clickmill.modeling.training.backend import choose_backend
from clickmill.modeling.training.batches import training_batches
from clickmill.modeling.training.learner import Learner
from clickmill.modeling.training.plan import resolve_plan
from clickmill.modeling.training.ranks.world import has_bf16, join
from clickmill.schema.columns import CRITEO
from clickmill.storage.store import FORMAT_VERSION, MANIFEST, Manifests, Spec
from components.jobs import run_job

NVIDIA = Architecture("dlrm", 128, (512, 256), (1024, 1024, 512, 256))
#: Twice what NVIDIA publishes for an A100.
_H100_RATE = 9e6
#: So many batches of different rows are generated. The epoch's shards are links to theirs.
_BATCHES = 32


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--batch-size", type=int, default=65_536, help="default: %(default)s")
    parser.add_argument("--epoch-steps", type=int, default=2000, help="default: about %(default)s")
    parser.add_argument("--table-rows", type=int, help="at most; default: by the GPU's memory")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --device cpu tries the benchmark out, given small sizes")
    if options.table_rows is None:  # The eager baseline's tables then take a seventh of the GPU.
        memory = torch.cuda.mem_get_info()[1] if options.device == "cuda" else total_memory()
        options.table_rows = memory // 40_000
    if options.epoch_steps < _BATCHES or min(options.batch_size, options.table_rows) < 128:
        parser.error(f"give at least {_BATCHES} steps, and 128 rows for a batch and a table")
    keep_compiled_code()
    name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{name}, {cores()} cores, torch {torch.__version__}", flush=True)

    with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as root:
        spec = _prepare(Path(root), _recipe(Path(root), options), options.epoch_steps)
        fitted, device = spec.manifests.features, options.device
        epoch_steps = fitted.rows["train"] // options.batch_size
        sizes = NVIDIA, [*fitted.tables.values()], device, has_bf16(device)
        race = Race(*sizes, Path(root, "batches.pt"), min(100, epoch_steps), epoch_steps)
        step = in_new_process("benchmarks.gpu:step_rate", spec, race)
        result = run_job(spec, lambda event: None)
        ours = Rates(step, product.steady_rate(spec.folder, result))
        waited = result["data_wait_seconds"]
        print(f"clickmill: {ours}, in {result['precision']}; it waited {waited:.1f} s for rows")
        lines: list[Comparison | Figure] = []
        for baseline, function in _baselines(device).items():
            theirs = in_new_process(function, race)
            print(f"{baseline}: {theirs}", flush=True)
            lines.append(Comparison(f"A step, beside {baseline}", [theirs.step], [ours.step], 2))
            lines.append(
                Comparison(f"An epoch, beside {baseline}", [theirs.epoch], [ours.epoch], 2)
            )
    if "H100" in name:
        lines.append(Figure("A step on an H100", [ours.step], ",.0f", least=_H100_RATE))
    kept = Figure("What an epoch keeps of the step's rate", [ours.epoch / ours.step], ".0%", 0.8)
    return report([*lines, kept])


def _recipe(root: Path, options: argparse.Namespace) -> Recipe:
    sizes = (min(ids + 1, options.table_rows) for ids in CARDINALITIES)
    hashed = {"ids": "hash", "hash_rows_by_column": dict(zip(CRITEO.sparse, sizes, strict=True))}
    return parse_recipe(
        {
            "data": {"paths": [str(root / "logs")], "val_fraction": 0.01, "test_fraction": 0.01},
            "features": hashed | {"number_buckets": 0},
            "model": asdict(NVIDIA),
            "train": {"batch_size": options.batch_size, "tables": "local", "compile": "always"},
            "launch": {"device": options.device},
        }
    )


def _prepare(root: Path, recipe: Recipe, steps: int) -> Spec:
    """The train stage's spec, with rows for about so many steps."""
    assert recipe.train.batch_size is not None
    write_criteo(root / "logs" / "day_0", _BATCHES * recipe.train.batch_size)
    real = Manifests.of(run_stages(root / "store", recipe, "preprocess"))
    copies = steps // _BATCHES
    linked = link_shards(real, root / "shards", copies * len(real.preprocess.shards), copies)
    fitting = Spec("features", recipe, str(root), str(root / "features"), {**linked.folders})
    header = {"format_version": FORMAT_VERSION, "stage": "features", "seconds": 0}
    storage.write_json(fitting.path(MANIFEST), header | to_record(features.run(fitting, Events())))
    inputs = {**linked.folders, "features": fitting.folder}
    spec = Spec("train", recipe, str(root), str(root / "train"), inputs)
    spec.write()
    return spec


def step_rate(spec: Spec, race: Race) -> float:
    """Rows a second on raw batches that are on the device. The baselines get them encoded."""
    world = join(spec.recipe.launch)
    learner = Learner(spec, resolve_plan(spec, None, world, Events()), world)
    learner.initialise_tables(Events())
    batches = [*training_batches(learner.plan.sampler, 0, _BATCHES // 2, world)]
    encoder = load_encoder(spec.inputs["features"])
    encoded = [(*encoder(b.dense.cpu(), b.ids.cpu()), b.labels.cpu()) for b in batches]
    torch.save([(dense[:, :13].clone(), *rest) for dense, *rest in encoded], race.batches)
    repeated, steps = itertools.cycle(batches), itertools.cycle(range(learner.plan.steps))
    rate = steps_per_second(lambda: learner.step(repeated, next(steps)), race.steps, race.device)
    return rate * learner.plan.batch_size


def _baselines(device: str) -> dict[str, str]:
    found = {"eager PyTorch": "benchmarks.baseline.eager:measure"}
    try:
        gpu = torch.device("cuda", 0) if device == "cuda" else None
        choose_backend(parse_recipe({"train": {"tables": "torchrec"}}), device, gpu)
    except UserError:
        print("TorchRec does not run here, and is left out.")
        return found
    return found | {"TorchRec": "benchmarks.baseline.train:measure"}


if __name__ == "__main__":
    sys.exit(main())
