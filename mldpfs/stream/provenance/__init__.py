"""Mapping between optimizer steps and rows, without replaying an epoch."""
