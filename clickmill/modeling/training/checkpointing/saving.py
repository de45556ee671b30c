"""Saving checkpoints from copies of the tables, and holding the best model until a save is due."""

import time
import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import psutil
import torch
from torch import Tensor

from clickmill import storage
from clickmill.config.recipe import Recipe
from clickmill.config.train import TrainConfig
from clickmill.core.errors import DamagedError
from clickmill.core.events import Events
from clickmill.core.resources import available_memory, describe_bytes
from clickmill.modeling.checkpoints import tensors
from clickmill.modeling.checkpoints.index import (
    DENSE_FILE,
    INDEX_FILE,
    Chunk,
    Index,
    is_checkpoint,
    read_index,
    write_index,
)
from clickmill.modeling.checkpoints.tensors import Checkpoint, TablePart, write_chunk
from clickmill.modeling.features import ENCODER_FILE
from clickmill.modeling.training.checkpointing.resuming import checkpoint_name, stored_steps
from clickmill.modeling.training.learner import Learner
from clickmill.modeling.training.ranks.world import ChunkTasks, World
from clickmill.storage.store import Spec

#: The memory that a copy must leave free: in bytes on the host, and as a share of a GPU's.
_SPARE_BYTES = 10**9
SPARE_GPU_SHARE = 0.1
#: Tables up to this size are so cheap to write that each best model is saved at once.
_CHEAP_BYTES = 2**30


class _Buffers:
    """Memory for two copies of the tables: one being written, and a better model found meanwhile.

    Each buffer is allocated when it is first needed. Every rank must make the same calls.
    """

    def __init__(self, recipe: Recipe, world: World, events: Events) -> None:
        self._launch, self._world, self._events = recipe.launch, world, events
        self._free: list[Tensor] = []
        self._made, self._most = 0, 2 if recipe.train.background_checkpoints else 0

    def take(self, parts: list[TablePart]) -> Tensor | None:
        """A buffer for the parts. None, on all ranks, if none is free and no other fits."""
        if not self._free and self._made < self._most:
            values = sum(each.numel() for part in parts for each in part.tensors.values())
            if (buffer := self._allocate(values)) is not None:
                self._made += 1
            return buffer
        return self._free.pop() if self._free else None

    def give_back(self, buffer: Tensor | None) -> None:
        if buffer is not None:
            self._free.append(buffer)

    def _allocate(self, values: int) -> Tensor | None:
        world = self._world
        if world.cuda:
            # Some steps have been taken by now, so their memory is not among what is free.
            free, total = torch.cuda.mem_get_info(world.device)
            (short,) = world.any(4 * values + SPARE_GPU_SHARE * total > free)
            if not short:
                return torch.empty(values, device=world.device)
        needed = sum(sorted(world.gather(4 * values))[-world.ranks_per_machine :])
        (short,) = world.any(needed + _SPARE_BYTES > self._free_on_host())
        if not short:
            if world.cuda and values:
                return _page_locked(values)
            # Page faults are most of the first copy's time. NumPy, unlike torch, uses huge pages.
            return torch.from_numpy(np.empty(values, np.float32))
        self._most = self._made
        size = f"{describe_bytes(needed)} more memory on a node, which is not free"
        if self._made:
            needs, effect = "Holding the best model while a checkpoint is written", "wait for that"
        else:
            needs, effect = "A background checkpoint", "pause for each"
        self._events.note("speed", f"{needs} needs {size}, so training will {effect} checkpoint.")
        return None

    def _free_on_host(self) -> int:
        world, limit = self._world, self._launch.memory_gb
        if limit is None:
            return available_memory()
        # Not every scheduler enforces its limit in a way that can be seen from inside.
        held = world.ranks_per_machine * psutil.Process().memory_info().rss
        nodes_here = world.ranks_per_machine // world.ranks_per_node
        return min(available_memory(), int(limit * 1e9) * nodes_here - held)


def _copy_parts(parts: list[TablePart], buffer: Tensor) -> list[TablePart]:
    """The same parts, with their values in the buffer."""
    copies = []
    for part in parts:
        views: dict[str, Any] = {}
        for name, tensor in part.tensors.items():
            copy = views[name] = buffer[: tensor.numel()].view(tensor.shape)
            # In blocks, because a GPU first packs a strided tensor in its own memory.
            for target, source in zip(copy.split(2**18), tensor.split(2**18), strict=True):
                target.copy_(source)
            buffer = buffer[tensor.numel() :]
        copies.append(replace(part, **views))
    return copies


def _page_locked(values: int) -> Tensor:
    """Host memory that a GPU writes at full speed. ``pin_memory`` rounds up to a power of two."""
    buffer, runtime = torch.zeros(values), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr())
    return buffer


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
        """The progress after a validation with this AUC, which may stop training early."""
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


def discard(folder: str) -> None:
    """Delete a checkpoint, the index first, so that a partial one never looks complete."""
    storage.remove(storage.join(folder, INDEX_FILE))
    storage.remove(folder)


@dataclass(frozen=True)
class _Snapshot:
    """A rank's share of the model at one step."""

    progress: Progress
    parts: list[TablePart]
    #: The dense layers' tensors. Empty on all ranks but the first.
    dense: dict[str, Tensor]
    #: The memory that holds the copied parts. None: they are not copied, so training has to wait.
    buffer: Tensor | None
    taken: float


class Saver:
    """Writes a training's checkpoints, in the background where it can, and prunes old ones.

    Every rank must make the same calls at the same steps. A checkpoint gets its index only after
    the best checkpoint that it names has one, so training resumes to the same result from any.
    """

    def __init__(self, spec: Spec, learner: Learner, template: Index, events: Events) -> None:
        self._spec, self._learner, self._template, self._events = spec, learner, template, events
        self._world, self._config = learner.world, spec.recipe.train
        self._buffers = _Buffers(spec.recipe, self._world, events)
        values = sum(template.tables.values()) * spec.recipe.model.embedding_dim
        self._cheap = 4 * values <= _CHEAP_BYTES
        #: The best model so far, while it is only in memory.
        self._held: _Snapshot | None = None
        self._writing: list[tuple[_Snapshot, ChunkTasks[Chunk | str]]] = []
        self._pruning: ChunkTasks[None] = ChunkTasks(self._world, [])
        #: When the state in the newest checkpoint was captured.
        self.last_saved = time.monotonic()
        self._newest_step = 0

    @property
    def writing(self) -> bool:
        """Whether this rank has files left to write."""
        return not all(tasks.done for _, tasks in self._writing)

    def save(self, progress: Progress, wait: bool) -> None:
        """Save this step. With ``wait``, the checkpoint is complete when any rank returns."""
        started = time.monotonic()
        self.commit()
        self._release_held(write=progress.result_step(self._config) != progress.step)
        if wait:
            self.commit()  # If time runs out, one whole checkpoint is better than two halves.
        self._write(self._snapshot(progress, copy=not wait))
        if wait:
            self._wait_for_pruning()
        self._report_stall(progress, started)

    def hold_best(self, progress: Progress) -> None:
        """Keep this step in memory, in place of the last best one."""
        started = time.monotonic()
        self._release_held(write=False)
        self._held = self._snapshot(progress, copy=True)
        if self._held.buffer is None:
            self._release_held(write=True)
        self._report_stall(progress, started)

    def save_if_due(self, progress: Progress, overdue: bool) -> None:
        """Start a due save, leaving a buffer for the next best model. No rank may be writing."""
        if self._held and (overdue or self._cheap):
            self._release_held(write=True)
        elif overdue and self._newest_step != progress.step:
            self.save(progress, wait=False)

    def finish(self, progress: Progress) -> None:
        """At the end of training, make sure that its result is a complete checkpoint."""
        if progress.result_step(self._config) == progress.step:
            self.save(progress, wait=True)
        else:
            self._release_held(write=True)
            self.commit()
            self._wait_for_pruning()

    def commit(self) -> None:
        """Wait for every rank's files, if a save is under way, and then write the index."""
        writing, self._writing = self._writing, []
        for snapshot, tasks in writing:
            mine = tasks.wait("save checkpoint", self._events)
            self._buffers.give_back(snapshot.buffer)
            written = [each for some in self._world.gather(mine) for each in some]
            if self._world.rank == 0:
                self._write_index(snapshot.progress, written)
        if writing:
            self._wait_for_pruning()
            # Deleting thousands of files takes minutes in S3.
            self._pruning = ChunkTasks(self._world, [self._prune] if self._world.rank == 0 else [])

    def compact(self, name: str) -> str:
        """Store a checkpoint again with int8 tables and no optimizer state, and return its name."""
        source, target = self._spec.path(name), self._spec.path(f"{name}-int8")
        index, world = read_index(source), self._world
        mine = index.chunks[world.rank :: world.size]
        calls = [partial(tensors.write_compact_chunk, source, target, chunk) for chunk in mine]
        chunks = world.gather(ChunkTasks(world, calls).wait("compact checkpoint", self._events))
        if world.rank == 0:
            weights = Checkpoint(source, index).dense("weights.")
            dense = {f"weights.{key}": tensor for key, tensor in weights.items()}
            files = index.files | {DENSE_FILE: self._write_dense(target, dense)}
            every = tuple(chunk for some in chunks for chunk in some)
            write_index(target, replace(index, files=files, chunks=every, compact=True))
        return f"{name}-int8"

    def _snapshot(self, progress: Progress, copy: bool) -> _Snapshot:
        parts = self._learner.table_parts(with_replicas=self._world.rank == 0)
        buffer = self._buffers.take(parts) if copy else None
        if copy and buffer is None:
            self.commit()
            buffer = self._buffers.take(parts)
        if buffer is not None:
            parts = _copy_parts(parts, buffer)
        return _Snapshot(progress, parts, self._learner.dense_tensors(), buffer, time.monotonic())

    def _release_held(self, write: bool) -> None:
        held, self._held = self._held, None
        if held and write:
            self._write(held)
        elif held:
            self._buffers.give_back(held.buffer)

    def _write(self, snapshot: _Snapshot) -> None:
        folder = self._spec.path(checkpoint_name(snapshot.progress.step))
        pieces = [piece for part in snapshot.parts for piece in part.chunks()]
        calls: list[Callable[[], Chunk | str]] = []
        if snapshot.dense:
            calls.append(partial(self._write_dense, folder, snapshot.dense))
        calls += [partial(write_chunk, folder, piece) for piece in pieces]
        self._writing.append((snapshot, ChunkTasks(self._world, calls)))
        self.last_saved, self._newest_step = snapshot.taken, snapshot.progress.step
        if snapshot.buffer is None:
            self.commit()
            self.last_saved = time.monotonic()

    def _write_dense(self, folder: str, dense: dict[str, Tensor]) -> str:
        """Write the encoder and the dense layers, and return the dense layers' checksum."""
        encoder = storage.join(self._spec.inputs["features"], ENCODER_FILE)
        storage.copy(encoder, storage.join(folder, ENCODER_FILE))
        return tensors.write_tensors(folder, DENSE_FILE, dense)

    def _write_index(self, progress: Progress, written: list[Chunk | str]) -> None:
        (dense_checksum,) = (each for each in written if isinstance(each, str))
        index = replace(
            self._template,
            plan=self._learner.plan.stored,
            progress=asdict(progress),
            files=self._template.files | {DENSE_FILE: dense_checksum},
            chunks=tuple(each for each in written if isinstance(each, Chunk)),
        )
        name = checkpoint_name(progress.step)
        write_index(self._spec.path(name), index)
        self._events.emit("checkpoint", step=progress.step, path=name)

    def _report_stall(self, progress: Progress, since: float) -> None:
        self._events.metrics(progress.step, {"checkpoint_stall_seconds": time.monotonic() - since})

    def _wait_for_pruning(self) -> None:
        self._pruning.wait("remove old checkpoints", self._events)

    def _prune(self) -> None:
        """Delete all checkpoints but the newest ones, and the best one that each of those names."""
        config, steps = self._config, stored_steps(self._spec.folder)
        whole = [step for step in steps if is_checkpoint(self._spec.path(checkpoint_name(step)))]
        kept = set(whole[: config.keep_checkpoints])
        for step in [*kept]:
            try:
                index = read_index(self._spec.path(checkpoint_name(step)))
            except DamagedError as error:
                self._events.note("damage", f"A kept checkpoint is damaged: {error}")
            else:
                kept.add(Progress(**index.progress).result_step(config))
        for step in set(whole) - kept:
            discard(self._spec.path(checkpoint_name(step)))
