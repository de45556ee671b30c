"""Features from a log's earlier events: histories and click rates."""
