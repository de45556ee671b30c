"""The commands. They import nothing slow until one of them runs."""
