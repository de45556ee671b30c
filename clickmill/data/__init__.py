"""From input files to checked shards of raw values."""
