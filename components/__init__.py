"""TorchX app definitions, and launching and watching a job."""
