"""Where things that are slow to make, and safe to lose, are kept between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # Without a home, "~" stays as it is, and would name a folder inside the current one.
    return Path("/", root, "clickmill")


def keep_compiled_code() -> None:
    """Torch's own choice is a temporary folder, which a reboot empties.

    Call this before importing torch, which writes that choice into the environment.
    """
    existing = next(folder for folder in cache_folder().parents if os.path.exists(folder))
    if os.access(existing, os.W_OK):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
