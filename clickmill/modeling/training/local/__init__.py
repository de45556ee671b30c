"""The local back end: all tables on one device, in plain torch."""
