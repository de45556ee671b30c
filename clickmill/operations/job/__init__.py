"""The processes of a TorchX job: an agent on each node, and a worker for each rank."""
