"""The stage store: immutable outputs, found by key, and the specs that they are made from.

``<root>/<stage>/<key>/`` holds a lock, a pointer and one folder for each attempt. A "stage"
here is any kind of output: one of the pipeline's, or a cached result such as a day's profile.
``<root>/ids/`` gives the keys of the pipeline's outputs, by their ids.
"""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pydantic import ValidationError

from clickmill import storage
from clickmill.core import __version__
from clickmill.core.errors import ClickmillError, DamagedError
from clickmill.core.stage_names import ALL_STAGES
from clickmill.formats import manifests, upgrade
from clickmill.formats.manifests import Source, from_record

if TYPE_CHECKING:  # A command that only looks at the store does not wait for this import.
    from clickmill.config.recipe import Recipe

FORMAT_VERSION = 1
_SPEC_VERSION = 1
MANIFEST = "manifest.json"
#: The kinds of output whose manifests list shards.
LISTS_SHARDS = ("preprocess", "columns")
#: The kind of output that has each id's past at one instant. It only saves time.
SUMMARY = "past_summary"
#: The kinds of output that those list: parsed files, and what joins and histories make of them.
#: No run claims one, so each is needed for as long as a list names it.
LISTED = ("parse", "side", "matches", "joined", "kept", "past", SUMMARY)
#: What a key's folder holds beside its attempts.
_KEY_FILES = {"lock", "pointer.json"}
_READS_AT_ONCE = 32
T = TypeVar("T")


def read_manifest(folder: str) -> dict[str, Any]:
    """The manifest of the output in a folder, as plain values."""
    return upgrade.manifest(storage.read_required(storage.join(folder, MANIFEST), FORMAT_VERSION))


def load_manifest(folder: str, kind: type[T]) -> T:
    """The manifest of the output in a folder, as one of the classes in ``formats.manifests``."""
    try:
        return from_record(kind, read_manifest(folder))
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        location = storage.join(folder, MANIFEST)
        raise DamagedError(f"{location} is damaged at {place}.", location) from None


def _manifest_of(stage: str, kind: type[T]) -> cached_property[T]:
    return cached_property(lambda self: load_manifest(self.folders[stage], kind))


@dataclass(frozen=True)
class Manifests:
    """The typed manifests of a run's outputs, each read once and on demand."""

    #: By stage.
    folders: Mapping[str, str]

    preprocess = _manifest_of("preprocess", manifests.PreprocessManifest)
    features = _manifest_of("features", manifests.FeaturesManifest)
    train = _manifest_of("train", manifests.TrainManifest)
    evaluate = _manifest_of("evaluate", manifests.EvaluateManifest)
    quantize = _manifest_of("quantize", manifests.QuantizeManifest)
    held_out = _manifest_of("held_out", manifests.FeaturesManifest)
    catch_up = _manifest_of("catch_up", manifests.TrainManifest)
    export = _manifest_of("export", manifests.ExportManifest)

    @classmethod
    def of(cls, outputs: Mapping[str, "Output"]) -> Self:
        return cls({stage: output.path for stage, output in outputs.items()})

    def __contains__(self, stage: str) -> bool:
        return stage in self.folders


@dataclass(frozen=True)
class Output:
    """A finished attempt at a stage."""

    stage: str
    key: str
    id: str
    path: str
    reused: bool = True

    @property
    def header(self) -> manifests.Header:
        return load_manifest(self.path, manifests.Header)

    @property
    def manifest(self) -> dict[str, Any]:
        """As plain values. For a stage of the pipeline, ``Manifests`` gives the typed form."""
        return read_manifest(self.path)


@dataclass(frozen=True)
class Store:
    """The outputs under one root, a folder or an S3 prefix."""

    root: str
    #: Called with a stage and a key before the key is used. ``Journal.store`` sets it.
    claim: Callable[[str, str], None] = field(default=lambda stage, key: None, compare=False)

    def find(self, stage: str, key: str) -> Output | None:
        """The output that the key points at."""
        self.claim(stage, key)
        return self._current(stage, key)

    def locate(self, stage: str, output_id: str) -> str | None:
        """The folder of the pipeline's output with this id, if the store has it."""
        entry = self._id_entry(stage, output_id)
        key = storage.read_optional(entry, FORMAT_VERSION).get("key")
        # An entry that exists, and gave no key, is damaged.
        key = key or self._scanned_keys(stage, rescan=storage.exists(entry)).get(output_id)
        if key is None:
            return None
        self.claim(stage, key)
        output = self._finished(stage, key, output_id)
        return output.path if output else None

    def keys(self, stage: str) -> Iterator[str]:
        """The keys of a stage. The root's other folders, such as ``digests``, have none."""
        with suppress(PermissionError):  # Not ours, such as lost+found.
            for name in storage.names(folder := storage.join(self.root, stage)):
                if _KEY_FILES & {*storage.names(storage.join(folder, name))}:
                    yield name

    def attempts(self, stage: str, key: str) -> list[str]:
        """The names of a key's attempts, finished or not."""
        return sorted({*storage.names(storage.join(self.root, stage, key))} - _KEY_FILES)

    def outputs(self, stage: str) -> Iterator[Output]:
        """Every finished attempt at a stage, whether or not its key still points at it."""
        for key in storage.names(storage.join(self.root, stage)):
            for attempt in storage.names(storage.join(self.root, stage, key)):
                if output := self._finished(stage, key, attempt):
                    yield output

    def shard_lists(self) -> dict[str, set[str]]:
        """For the folder of each output that lists shards, the ids of the outputs that it needs."""
        lists = {}
        for output in (output for stage in LISTS_SHARDS for output in self.outputs(stage)):
            with suppress(DamagedError):  # The run that needs it makes it again.
                listed = load_manifest(output.path, manifests.PreprocessManifest)
                parsed = {file.output for file in listed.files}
                lists[output.path] = parsed.union(*listed.uses.values())
        return lists

    def unfinished(self, stage: str) -> list[str]:
        """The folders of the attempts at a stage that have begun and not finished."""

        def of_key(key: str) -> str | None:
            with suppress(ClickmillError, OSError):  # The key's own run reports it.
                if attempt := self._pointer(stage, key).get("unfinished"):
                    return storage.join(self.root, stage, key, attempt)
            return None

        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            return [*filter(None, pool.map(of_key, storage.names(storage.join(self.root, stage))))]

    def lock_path(self, stage: str, key: str) -> str:
        return storage.join(self.root, stage, key, "lock")

    def produce(
        self,
        stage: str,
        key: str,
        build: Callable[[str], dict[str, Any]],
        redo: str | None = None,
        on_wait: Callable[[], None] = lambda: None,
    ) -> Output:
        """Reuse the key's output, or publish what ``build(folder)`` writes and returns.

        An unfinished attempt is continued in its own folder. ``redo`` forces a new attempt, once
        for each token, and resumes a forced attempt that was interrupted.
        """
        self.claim(stage, key)
        if redo is None and (output := self._current(stage, key)):
            return output
        with storage.lock(self.lock_path(stage, key), on_wait):
            output = self._current(stage, key)
            if output and redo in (None, output.header.redo):
                return output
            pointer = self._pointer(stage, key)
            if "unfinished" not in pointer or (redo and not pointer["redo"]):
                pointer |= {"unfinished": uuid.uuid4().hex[:16], "redo": redo}
                self._point(stage, key, pointer)
            attempt = pointer["unfinished"]
            folder = storage.join(self.root, stage, key, attempt)
            if not self._finished(stage, key, attempt):
                started = time.time()
                result = build(folder)
                header = {
                    "format_version": FORMAT_VERSION,
                    "clickmill": __version__,
                    "stage": stage,
                    "key": key,
                    "id": attempt,
                    "redo": redo,
                    "finished": time.time(),
                    "seconds": time.time() - started,
                }
                if stage in ALL_STAGES:
                    entry = {"format_version": FORMAT_VERSION, "key": key}
                    storage.write_json(self._id_entry(stage, attempt), entry)
                # Even a holder that lost its lease this very moment cannot change an output.
                storage.write_json(storage.join(folder, MANIFEST), header | result, overwrite=False)
            self._point(stage, key, {"output": attempt})
            return Output(stage, key, attempt, folder, reused=False)

    def parts_of(self, location: str) -> list[str]:
        """Split a location into its stage, key and further names. Empty if it is elsewhere."""
        inside = location.startswith(f"{self.root}/")
        return storage.relative(location, self.root).split("/") if inside else []

    def discard(self, folder: str) -> None:
        """Invalidate an output, so that its key is produced again. ``gc`` frees its files."""
        storage.remove(storage.join(folder, MANIFEST))

    def delete(self, stage: str, key: str, attempt: str) -> None:
        """Delete an attempt's files. The manifest goes first, so that no half output is left."""
        folder = storage.join(self.root, stage, key, attempt)
        for location in (storage.join(folder, MANIFEST), folder, self._id_entry(stage, attempt)):
            storage.remove(location)

    def reopen(self, stage: str, key: str, attempt: str, without: Iterable[str]) -> None:
        """Mark an attempt as unfinished and delete these files, for ``produce`` to make again."""
        with storage.lock(self.lock_path(stage, key)):
            self._point(stage, key, {"unfinished": attempt, "redo": None})
            for name in (MANIFEST, *without):
                storage.remove(storage.join(self.root, stage, key, attempt, name))

    def _id_entry(self, stage: str, output_id: str) -> str:
        return storage.join(self.root, "ids", stage, f"{output_id}.json")

    def _scanned_keys(self, stage: str, rescan: bool) -> dict[str, str]:
        """Keys by id, for outputs without an entry. The stage is scanned once, and that is kept."""
        location = storage.join(self.root, "ids", f"{stage}.json")
        record = {} if rescan else storage.read_optional(location, FORMAT_VERSION)
        if not record:
            record = {"keys": {output.id: output.key for output in self.outputs(stage)}}
            with suppress(ClickmillError, OSError):  # The store may be read-only to this user.
                storage.write_json(location, record | {"format_version": FORMAT_VERSION})
        return record["keys"]

    def _current(self, stage: str, key: str) -> Output | None:
        attempt = self._pointer(stage, key).get("output")
        return self._finished(stage, key, attempt) if attempt else None

    def _finished(self, stage: str, key: str, attempt: str) -> Output | None:
        folder = storage.join(self.root, stage, key, attempt)
        finished = storage.exists(storage.join(folder, MANIFEST))
        return Output(stage, key, attempt, folder) if finished else None

    def _pointer(self, stage: str, key: str) -> dict[str, Any]:
        location = storage.join(self.root, stage, key, "pointer.json")
        with suppress(FileNotFoundError):  # ``gc`` removes a key that has no attempt left.
            if storage.exists(location):
                return storage.read_versioned(location, FORMAT_VERSION)
        return {}

    def _point(self, stage: str, key: str, pointer: dict[str, Any]) -> None:
        location = storage.join(self.root, stage, key, "pointer.json")
        storage.write_json(location, pointer | {"format_version": FORMAT_VERSION})


@dataclass(frozen=True)
class Spec:
    """All that one attempt at a stage needs, so that it can run in any process."""

    stage: str
    recipe: "Recipe"
    #: The root of the stage store, and this attempt's folder in it.
    store: str
    folder: str
    #: The folders of the outputs that this stage reads, by stage.
    inputs: dict[str, str] = field(default_factory=dict)
    sources: tuple[Source, ...] = ()
    redo: str | None = None

    @property
    def location(self) -> str:
        return self.path("spec.json")

    def path(self, *parts: str) -> str:
        """A location within the attempt's folder."""
        return storage.join(self.folder, *parts)

    @cached_property
    def manifests(self) -> Manifests:
        """The manifests of the outputs that this stage reads."""
        return Manifests(self.inputs)

    def write(self) -> None:
        record = asdict(self) | {"recipe": self.recipe.model_dump(mode="json")}
        storage.write_json(self.location, {"format_version": _SPEC_VERSION, **record})

    @classmethod
    def read(cls, location: str) -> Self:
        from clickmill.config.recipe import parse_recipe

        record = storage.read_versioned(location, _SPEC_VERSION)
        del record["format_version"]
        record["recipe"] = parse_recipe(record["recipe"], location)
        record["sources"] = from_record(tuple[Source, ...], record["sources"])
        return cls(**record)
