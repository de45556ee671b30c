"""The split into training, validation and test rows, and the encoder."""

ENCODER_FILE = "encoder.safetensors"
