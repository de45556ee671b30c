"""Freeing old outputs: first what must stay, then the sweep."""
