"""The distributed training job and its checkpoints."""
