"""Adding histories and click rates to a run's rows."""

from clickmill.core.events import Events
from clickmill.data.joins.lookup import Lookup
from clickmill.formats.manifests import PreprocessManifest
from clickmill.storage.store import Spec


def with_past(spec: Spec, joined: PreprocessManifest, events: Events) -> PreprocessManifest:
    """The manifest with the features of its schema's ``past`` added to each shard."""
    raise NotImplementedError


def newest_past(spec: Spec, until: int) -> list[Lookup]:
    """Each id's histories and click rate, from the events before a time less the label delay."""
    return []
