"""Building a user's own model from the source that the recipe carries."""

import inspect
import linecache
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
import xxhash
from torch import nn

from clickmill.config.model import ModelConfig
from clickmill.core.errors import UserError

_ROWS = 5


def build(config: ModelConfig, dense_width: int, tables: int, labels: int = 1) -> nn.Module:
    """Build a user's model and try it out, so that a fault shows before training."""
    kind, module_name = _class(config)
    name, joint = kind.__name__, {} if is_copied(config) else {"labels": labels}
    with _explained(config, module_name, f"cannot be built as {name}(config, dense_width, tables)"):
        model = kind(config, dense_width, tables, **joint)
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        raise UserError(
            f"The model {config.import_path} uses BatchNorm, whose statistics would count the "
            "padding rows and differ between ranks. Use LayerNorm."
        )
    if torch.get_default_device().type != "meta":
        _try_out(model, config, module_name, dense_width, tables, joint.get("labels", 1))
    if joint or labels == 1:
        return model
    return _Copies(model, [kind(config, dense_width, tables) for _ in range(labels - 1)])


def is_copied(config: ModelConfig) -> bool:
    """Whether the model knows of one label only, so that each label gets a copy of it."""
    return (
        config.kind == "custom" and "labels" not in inspect.signature(_class(config)[0]).parameters
    )


class _Copies(nn.Module):
    """A copy of a single-label model for each label. The copies share the tables."""

    def __init__(self, main: nn.Module, others: list[nn.Module]) -> None:
        super().__init__()
        self.main_label, self.other_labels = main, nn.ModuleList(others)

    def forward(self, dense: torch.Tensor, embeddings: torch.Tensor) -> torch.Tensor:
        logits = [self.main_label(dense, embeddings)]
        for other in self.other_labels:
            logits.append(other(dense, embeddings))
        return torch.stack(logits, dim=-1).flatten(1)


def _class(config: ModelConfig) -> tuple[type[nn.Module], str]:
    """The user's class, and the name of its module."""
    assert config.import_path is not None
    assert config.source_code is not None
    origin, _, name = config.import_path.rpartition(":")
    module_name = f"custom_model_{xxhash.xxh3_64_hexdigest((origin + config.source_code).encode())}"
    with _explained(config, module_name, "cannot be imported"):
        module = sys.modules.get(module_name) or _load(module_name, origin, config.source_code)
    kind = getattr(module, name, None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UserError(f"model.import_path: {origin} has no torch.nn.Module called {name}.")
    return kind, module_name


def _load(name: str, origin: str, source: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file = f"{name}.py"
    if not origin.endswith(".py"):
        module.__package__ = origin.rpartition(".")[0]
    # TorchScript and tracebacks look for the text here. Without a date, it is never dropped.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except Exception:
        del sys.modules[name]
        raise
    return module


def _try_out(
    model: nn.Module, config: ModelConfig, module: str, dense_width: int, tables: int, labels: int
) -> None:
    generator = torch.Generator().manual_seed(0)
    dense = torch.randn(_ROWS, dense_width, generator=generator)
    embeddings = 0.1 * torch.randn(_ROWS, tables, config.embedding_dim, generator=generator)
    model.eval()
    with _explained(config, module, "fails on a batch"), torch.no_grad():
        logits, alone = model(dense, embeddings), model(dense[:1], embeddings[:1])
        if logits.dim() > 2 or (logits.shape[:1], alone.shape[:1]) != ((_ROWS,), (1,)):
            raise ValueError(
                f"return one logit a row, not the shapes {[*logits.shape]} for {_ROWS} rows and "
                f"{[*alone.shape]} for 1"
            )
        if labels > 1 and logits.shape[1:] != (labels,):
            raise ValueError(f"return the shape [rows, {labels}], not {[*logits.shape]}")
        if not torch.allclose(logits[:1], alone, rtol=1e-3, atol=1e-4):
            raise ValueError("a row's logit must not depend on the other rows, or on chance")
    with _explained(config, module, "cannot be scripted"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*torch.jit.*")  # its deprecation notice
        torch.jit.script(model)
    model.train()


@contextmanager
def _explained(config: ModelConfig, module: str, problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == f"{module}.py"]
        place = f", line {lines[-1]}," if lines else ""
        advice = ""
        if isinstance(error, ImportError):
            advice = ". Only this one file travels with the recipe; install what it imports."
        raise UserError(
            f"The model {config.import_path}{place} {problem}: {str(error).strip()}{advice}"
        ) from None
