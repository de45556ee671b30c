"""The training job: its plan, its two back ends, its loop and its checkpoints."""
