"""A checkpoint's tensor files, each with a checksum."""

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from clickmill import storage
from clickmill.errors import DamagedError, DivergedError


def write_tensors(folder: str, name: str, tensors: dict[str, Tensor]) -> str:
    """Write finite tensors, and return the file's checksum."""
    tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    for tensor in tensors.values():
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise DivergedError("The weights are no longer finite")
    content = safetensors.torch.save(tensors)
    storage.write_bytes(storage.join(folder, name), content)
    return xxhash.xxh3_128_hexdigest(content)


def read_tensors(folder: str, name: str, checksum: str) -> dict[str, Tensor]:
    """A file's tensors, verified, and mapped into memory rather than read."""
    location = storage.join(folder, name)
    try:
        with storage.local_copy(location) as path:
            if storage.digest(path) != checksum:
                raise DamagedError(f"{location} does not match its checksum.")
            return safetensors.torch.load_file(path)
    except FileNotFoundError:
        raise DamagedError(f"{location} is missing.") from None
