"""From shards to an exported model."""
