"""Each stage on full-size metadata and little data: `make bench-scale`."""
