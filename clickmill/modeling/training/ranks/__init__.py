"""A job's ranks: their devices, their process group, and diagnosing GPU and NCCL errors."""
