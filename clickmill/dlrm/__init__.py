"""The command line of Meta's ``torchrec_dlrm``, as a recipe."""
