"""Finding input files and parsing them into raw values."""
