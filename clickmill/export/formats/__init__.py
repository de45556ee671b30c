"""The formats of an export. Each is a module with these names:

- ``FILE``, and ``PACKAGES``: what it takes to run that file
- ``write(checkpoint, quantized, path)``, from the quantize stage's folder
- ``load(path)``, which gives a function from ``dense`` and ``ids`` to probabilities
"""

from types import ModuleType


def format_module(name: str) -> ModuleType:
    """Imported on demand, because some formats need optional packages or TorchRec."""
    match name:
        case "pt2":
            from clickmill.export.formats import pt2 as module
        case "onnx":
            from clickmill.export.formats import onnx as module  # type: ignore[no-redef]
        case "torchrec":
            from clickmill.export.formats import torchrec as module  # type: ignore[no-redef]
        case _:
            from clickmill.export.formats import torchscript as module  # type: ignore[no-redef]
    return module
