"""The split into training, validation and test rows, and the encoder."""

ENCODER_FILE = "encoder.safetensors"
#: After a warm start: each table's embedding indices that now stand for other ids than before.
NEW_ROWS_FILE = "new_rows.safetensors"
