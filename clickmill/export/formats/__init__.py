"""The formats of an export. Each is a module with these names:

- ``FILE``, and ``PACKAGES``: what it takes to run that file
- ``write(checkpoint, quantized, path)``, from the quantize stage's folder
- ``load(path)``, which gives a function from ``dense`` and ``ids`` to probabilities
"""

from importlib import import_module
from types import ModuleType


def format_module(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")
