"""Translates the command line of Meta's ``torchrec_dlrm`` into a recipe."""
