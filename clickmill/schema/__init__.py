"""The typed core: a log's columns, its rows in memory, sets of rows, and embedding tables."""
