"""Resolving a version and checking that it may be read."""
