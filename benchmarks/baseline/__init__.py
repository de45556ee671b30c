"""TorchRec, used the way Meta's ``torchrec_dlrm`` uses it."""
