"""The spec file: all that a stage needs, so that it can run in any process."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Self

from clickmill import storage
from clickmill.config.recipe import Recipe, parse_recipe
from clickmill.formats.manifests import Source
from clickmill.storage.store import Manifests

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Spec:
    """One attempt at a stage: its settings, its inputs and its folder."""

    stage: str
    recipe: Recipe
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
        storage.write_json(self.location, {"format_version": FORMAT_VERSION, **record})

    @classmethod
    def read(cls, location: str) -> Self:
        record = storage.read_versioned(location, FORMAT_VERSION)
        del record["format_version"]
        record["recipe"] = parse_recipe(record["recipe"], location)
        record["sources"] = tuple(Source(**source) for source in record["sources"])
        return cls(**record)
