"""Reading click logs, and the Arrow shards that hold their raw values."""
