"""What every other package builds on: errors, events, findings, hashing and machine resources."""

__version__ = "0.2.0"
