"""Listing and opening files, on a disk, in S3, on a web server or in a Delta table."""
