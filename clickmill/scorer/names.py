"""Matching a model's column names with those of a file, a frame or a request."""

import re
import unicodedata


def fold_name(name: str) -> str:
    """A name without its case, and with one mark for spaces, dashes and underscores."""
    if not name or (name.isascii() and name.isalnum()):
        return name.lower()
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())
