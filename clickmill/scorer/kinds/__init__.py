"""The kinds of feature. Each is a module here with a ``KIND``, which ``kind.py`` describes."""

from importlib import import_module

from .kind import FeatureKind

#: In the order of their slots. Add a new kind at the end, so that stored models keep theirs.
_MODULES = ("dense", "sparse", "multi_hot", "vector")

KINDS: dict[str, FeatureKind] = {
    kind.name: kind for kind in (import_module(f".{name}", __name__).KIND for name in _MODULES)
}
