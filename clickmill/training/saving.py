"""Saving checkpoints from all ranks, in the background where a copy fits in memory."""

import re
import time
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import psutil
import torch
from torch import Tensor

from clickmill import storage
from clickmill.checkpoints.index import (
    DENSE_FILE,
    INDEX_FILE,
    TRAINING_VERSION,
    Chunk,
    Index,
    is_checkpoint,
    read_index,
    training_settings,
    write_index,
)
from clickmill.checkpoints.tensors import (
    Checkpoint,
    TablePart,
    write_compact_chunk,
    write_tables,
    write_tensors,
)
from clickmill.config.train import TrainConfig
from clickmill.core.errors import DamagedError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.core.resources import available_memory, describe_bytes
from clickmill.features import ENCODER_FILE
from clickmill.storage.spec import Spec
from clickmill.training.learner import Learner

_SPARE_BYTES = 10**9
Written = tuple[dict[str, str], list[Chunk]]


@dataclass(frozen=True)
class Progress:
    """How far training has come, as a checkpoint stores it."""

    step: int = 0
    #: Whether every training row has been learnt at least once.
    whole_epoch: bool = False
    last_auc: float | None = None
    best_step: int | None = None
    best_auc: float | None = None
    #: Validations in a row that did not beat the best.
    misses: int = 0
    #: Why training ended before its last step.
    stopped: str | None = None

    def validated(self, auc: float, config: TrainConfig) -> Self:
        if self.best_auc is None or auc > self.best_auc:
            after = replace(self, last_auc=auc, best_step=self.step, best_auc=auc, misses=0)
        else:
            after = replace(self, last_auc=auc, misses=self.misses + 1)
        if config.target_auc is not None and auc >= config.target_auc:
            return replace(after, stopped=f"validation AUC reached {config.target_auc:g}")
        if config.patience is not None and after.misses >= config.patience:
            return replace(after, stopped=f"no better AUC in {after.misses} validation(s)")
        return after

    def result_step(self, config: TrainConfig) -> int:
        """The step whose checkpoint would be the result, if training ended here."""
        return self.best_step if config.keep_best and self.best_step else self.step


def checkpoint_template(spec: Spec) -> Index:
    """What all checkpoints of this training have in common."""
    recipe, features = spec.recipe, spec.manifests.features
    # How the result is stored does not change what is learnt on the way.
    uncompacted = {"compact_checkpoint": False}
    settings = training_settings(recipe, **uncompacted)
    sections = {name: getattr(recipe, name).keyed() for name in ("data", "features", "model")}
    learnt = [each for each in spec.sources if each.digest in features.trained_on.ranges]
    parent = warm_checkpoint(spec)
    inherited = parent.index.sources if parent else {}
    return Index(
        training=fingerprint([TRAINING_VERSION, features.content, settings]),
        recipe={"seed": recipe.seed, **sections, "train": recipe.train.keyed() | uncompacted},
        schema=features.schema.to_json(),
        tables=features.tables,
        trained_on=features.trained_on.to_json(),
        sources=inherited | {each.path: each.digest for each in learnt},
        progress={},
        files={ENCODER_FILE: features.encoder_checksum},
        chunks=(),
    )


def warm_checkpoint(spec: Spec) -> Checkpoint | None:
    """The checkpoint to start from, unless the features stage found that it no longer applies."""
    folder = spec.recipe.train.warm_start
    return Checkpoint.open(folder) if folder and spec.manifests.features.warm_start else None


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step}"


def stored_steps(spec: Spec) -> list[int]:
    """The steps that have a folder, whole or not, newest first."""
    found = (re.fullmatch(r"step-(\d+)", name) for name in storage.names(spec.path("checkpoints")))
    return sorted((int(match[1]) for match in found if match), reverse=True)


def discard(folder: str) -> None:
    # The index goes first, so that an interruption leaves no half checkpoint that looks whole.
    storage.remove(storage.join(folder, INDEX_FILE))
    storage.remove(folder)


class Saver:
    """Every rank must make the same calls at the same steps."""

    def __init__(self, spec: Spec, learner: Learner, template: Index, events: Events) -> None:
        self._spec, self._learner, self._template, self._events = spec, learner, template, events
        self._world = learner.world
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[Written] | None = None
        self._progress = Progress()
        self._chunks: list[Chunk] = []
        self._buffer: Tensor | None = None
        self._background = spec.recipe.train.background_checkpoints
        self.last_saved = time.monotonic()

    @property
    def writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def save(self, progress: Progress, wait: bool) -> None:
        started = time.monotonic()
        self.commit()
        first = self._world.rank == 0
        parts = self._learner.table_parts(with_replicas=first)
        dense = self._learner.dense_tensors()
        background = not wait and self._reserve_buffer(parts)
        if background:
            parts = self._snapshot(parts)
        folder = self._spec.path(checkpoint_name(progress.step))
        self._progress = progress
        self._writing = self._writer.submit(self._write, folder, parts, dense)
        if not background:
            self._report_while_writing(parts)
            self.commit()
        self.last_saved = time.monotonic()
        self._events.metrics(progress.step, {"checkpoint_stall_seconds": self.last_saved - started})

    def commit(self) -> None:
        """Wait for every rank's files, if a save is under way, and then write the index."""
        if self._writing is None:
            return
        writing, self._writing = self._writing, None
        written = self._world.gather(writing.result())
        if self._world.rank == 0:
            name = checkpoint_name(self._progress.step)
            index = replace(
                self._template,
                plan=self._learner.plan.stored,
                progress=asdict(self._progress),
                files=self._template.files | written[0][0],
                chunks=tuple(chunk for _, chunks in written for chunk in chunks),
            )
            write_index(self._spec.path(name), index)
            self._events.emit("checkpoint", step=self._progress.step, path=name)
            self._prune()

    def compact(self, name: str) -> str:
        """Store a checkpoint again with int8 tables and no optimizer state, and return its name."""
        source, target = self._spec.path(name), self._spec.path(f"{name}-int8")
        index, world = read_index(source), self._world
        mine = index.chunks[world.rank :: world.size]
        chunks = world.gather([write_compact_chunk(source, target, chunk) for chunk in mine])
        if world.rank == 0:
            weights = Checkpoint(source, index).dense("weights.")
            dense = {f"weights.{key}": tensor for key, tensor in weights.items()}
            files = index.files | self._write(target, [], dense)[0]
            every = tuple(chunk for some in chunks for chunk in some)
            write_index(target, replace(index, files=files, chunks=every, compact=True))
        return f"{name}-int8"

    def _write(self, folder: str, parts: list[TablePart], dense: dict[str, Tensor]) -> Written:
        self._world.select_device()
        files, self._chunks = {}, []
        if dense:
            files[DENSE_FILE] = write_tensors(folder, DENSE_FILE, dense)
            encoder = storage.join(self._spec.inputs["features"], ENCODER_FILE)
            storage.copy(encoder, storage.join(folder, ENCODER_FILE))
        for chunk in write_tables(folder, parts):
            self._chunks.append(chunk)
        return files, [*self._chunks]

    def _report_while_writing(self, parts: list[TablePart]) -> None:
        """A long save that gets on must not look like a hang, and one that is stuck must."""
        assert self._writing is not None
        total, reported = sum(len(part.weight) for part in parts), 0
        while futures.wait([self._writing], timeout=2).not_done:
            if (done := sum(b - a for a, b in (chunk.rows for chunk in self._chunks))) > reported:
                self._events.progress("save checkpoint", reported := done, total)
        if reported:
            self._events.progress("save checkpoint", total, total)

    def _reserve_buffer(self, parts: list[TablePart]) -> bool:
        """Whether saves can go on in the background. This is decided once, by all ranks."""
        if self._background and self._buffer is None:
            values = sum(tensor.numel() for part in parts for tensor in part.tensors.values())
            shares = sorted(self._world.gather(4 * values))
            needed = sum(shares[-self._world.ranks_per_machine :])
            free = available_memory()
            if limit := self._spec.recipe.launch.memory_gb:
                # Not every scheduler enforces its limit in a way that can be seen from inside.
                held = self._world.ranks_per_machine * psutil.Process().memory_info().rss
                nodes_here = self._world.ranks_per_machine // self._world.ranks_per_node
                free = min(free, int(limit * 1e9) * nodes_here - held)
            (short,) = self._world.any(needed + _SPARE_BYTES > free)
            self._background = not short
            if short:
                self._events.warn(
                    f"A background checkpoint needs {describe_bytes(needed)} more memory on a "
                    "node, which is not free, so training will pause for each checkpoint."
                )
            else:
                self._buffer = torch.empty(values)
        return self._background

    def _snapshot(self, parts: list[TablePart]) -> list[TablePart]:
        assert self._buffer is not None
        free, copies = self._buffer, []
        for part in parts:
            tensors: dict[str, Any] = {}
            for name, tensor in part.tensors.items():
                copy = tensors[name] = free[: tensor.numel()].view(tensor.shape)
                # In blocks, because a GPU first packs a strided tensor in its own memory.
                for target, source in zip(copy.split(2**18), tensor.split(2**18), strict=True):
                    target.copy_(source)
                free = free[tensor.numel() :]
            copies.append(replace(part, **tensors))
        return copies

    def _prune(self) -> None:
        """Keep the newest checkpoints, and the best one that each of them points back to."""
        config, steps = self._spec.recipe.train, stored_steps(self._spec)
        whole = [step for step in steps if is_checkpoint(self._spec.path(checkpoint_name(step)))]
        kept = set(whole[: config.keep_checkpoints])
        for step in [*kept]:
            try:
                index = read_index(self._spec.path(checkpoint_name(step)))
            except DamagedError as error:
                self._events.warn(f"A kept checkpoint is damaged: {error}")
            else:
                kept.add(Progress(**index.progress).result_step(config))
        for step in set(whole) - kept:
            discard(self._spec.path(checkpoint_name(step)))
