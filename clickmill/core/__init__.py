"""What every other package builds on: errors, events, hashing, metrics and the typed core."""

__version__ = "0.2.0"
